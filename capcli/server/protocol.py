"""uvicorn's HTTP protocol, with the timeout for request headers that it lacks."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

from capcli.limits import MAX_HEADER_SECONDS


class HeaderTimeoutProtocol(H11Protocol):
    """Closes a connection that has no complete request header after `MAX_HEADER_SECONDS`.

    uvicorn's keep-alive timer starts only after a response, and any received byte cancels it.
    """

    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_header_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._restart_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_header_timer()

    def _restart_header_timer(self) -> None:
        self._cancel_header_timer()
        self._header_timer = self.loop.call_later(MAX_HEADER_SECONDS, self._close_if_no_request)

    def _cancel_header_timer(self) -> None:
        if self._header_timer is not None:
            self._header_timer.cancel()

    def _close_if_no_request(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
