"""Validates the options of `serve`, binds the socket, and runs the server."""

import os
import socket

import uvicorn

from capcli.config.inference import ServeOptions
from capcli.errors import CapcliError, UsageError
from capcli.server.guard import is_loopback
from capcli.server.protocol import HeaderTimeoutProtocol

_MIN_TOKEN_LENGTH = 16


def serve(options: ServeOptions) -> None:
    token = options.token or os.environ.get("CAPCLI_TOKEN")
    if not token and not is_loopback(options.host):
        raise UsageError(
            f"--host {options.host} allows remote connections, so it needs --token or CAPCLI_TOKEN."
        )
    if token and not (len(token) >= _MIN_TOKEN_LENGTH and token.isascii()):
        raise UsageError(f"A token needs at least {_MIN_TOKEN_LENGTH} ASCII characters.")
    # Bind first, so that a port in use is reported before torch is imported.
    with _create_listener(options.host, options.port) as listener:
        from capcli.server.app import create_app
        from capcli.server.models import load_models

        app = create_app(load_models(options), token)
        host = f"[{options.host}]" if ":" in options.host else options.host
        options.reporter.note(
            f"Serving on http://{host}:{listener.getsockname()[1]}/ until Ctrl-C."
        )
        config = uvicorn.Config(
            app,
            http=HeaderTimeoutProtocol,
            ws="none",
            log_level="warning",
            server_header=False,
            proxy_headers=False,
        )
        uvicorn.Server(config).run([listener])


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise CapcliError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Change --port or --host."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # avoids a 40 ms delay per reply
    return listener
