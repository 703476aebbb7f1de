"""Checks that run before a request body is parsed."""

import asyncio
import ipaddress
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from capcli.limits import MAX_QUEUED_REQUESTS, MAX_REQUEST_BYTES, MAX_UPLOAD_SECONDS

_BODY_TOO_LARGE_MESSAGE = (
    f"The body is larger than {MAX_REQUEST_BYTES // 2**20} MiB. Scale the image down."
)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


class GuardMiddleware:
    """Checks the host, origin and token, and limits body size and queued requests."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token, self._queued_count = app, token, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        is_inference = scope["method"] not in ("GET", "HEAD")
        if rejection := self._check_request(Headers(scope=scope), is_inference):
            status, detail = rejection
            headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
            return await JSONResponse({"detail": detail}, status, headers)(scope, receive, send)
        self._queued_count += is_inference
        try:
            return await self._app(scope, _limit_body(receive), send)
        finally:
            self._queued_count -= is_inference

    def _check_request(self, headers: Headers, is_inference: bool) -> tuple[int, str] | None:
        """Return the status code and message with which to reject the request, or None."""
        host = headers.get("host", "").lower()
        # DNS rebinding lets another site's page reach this server, but it cannot know the token.
        if not self._token and not is_loopback(_parse_host_name(host)):
            return 403, "The Host header must be localhost, unless the server has a --token."
        if headers.get("origin", f"http://{host}").lower() not in (
            f"http://{host}",
            f"https://{host}",
        ):
            return 403, "Cross-origin requests are not allowed."
        if not is_inference:
            return None
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        if self._token and not (
            scheme.lower() == "bearer"
            and secrets.compare_digest(credentials.encode(), self._token.encode())
        ):
            return 401, "Send the server's token, as Authorization: Bearer TOKEN."
        if int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
            return 413, _BODY_TOO_LARGE_MESSAGE
        if self._queued_count >= MAX_QUEUED_REQUESTS:
            return 503, "The request queue is full. Try again shortly."
        return None


def _parse_host_name(host: str) -> str:
    with suppress(ValueError):
        return "" if "@" in host else urlsplit(f"//{host}").hostname or ""
    return ""


def _limit_body(receive: Receive) -> Receive:
    """Wrap `receive` with a size limit and a timeout, since a chunked body has no length."""
    body_size, deadline = 0, asyncio.get_running_loop().time() + MAX_UPLOAD_SECONDS

    async def receive_with_limits() -> Message:
        nonlocal body_size
        try:
            async with asyncio.timeout_at(deadline):
                message = await receive()
        except TimeoutError as error:
            raise HTTPException(
                408, f"The upload timed out after {MAX_UPLOAD_SECONDS} seconds."
            ) from error
        body_size += len(message.get("body", b""))
        if body_size > MAX_REQUEST_BYTES:
            raise HTTPException(413, _BODY_TOO_LARGE_MESSAGE)
        return message

    return receive_with_limits
