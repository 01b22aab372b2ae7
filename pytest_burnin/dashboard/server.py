"""Listens, and runs the application until it is told to stop."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable
from pathlib import Path

import uvicorn

from pytest_burnin.dashboard.app import application
from pytest_burnin.dashboard.guard import Guard, is_loopback
from pytest_burnin.spec.errors import SpecError


def serve_until_stopped(ledger: Path, host: str, port: int, say: Callable[[str], None]) -> None:
    with _listening(host, port) as listener:
        address, port = listener.getsockname()[:2]
        is_private = is_loopback(address)
        name = socket.gethostname() if address in ("0.0.0.0", "::") else host
        say(f"The dashboard is at http://{f'[{name}]' if ':' in name else name}:{port}/")
        if not is_private:
            say("It has no login: whoever reaches this port can read the campaign's evidence.")
        app = Guard(application(ledger), {"localhost", host.lower()} if is_private else None)
        config = uvicorn.Config(
            app, log_level="warning", ws="none", server_header=False, timeout_graceful_shutdown=3
        )
        with contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _listening(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        why = str(getattr(error, "strerror", error)).partition(" (")[0]
        fix = "give another --host or --port; port 0 picks a free one"
        raise SpecError(f"{host}:{port}", f"cannot listen there: {why}; {fix}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
