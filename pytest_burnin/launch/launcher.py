"""A launcher turns (host, argv) into a command line that runs argv on that host."""

from __future__ import annotations

import socket
import sys
from collections.abc import Sequence
from typing import Protocol


class Launcher(Protocol):
    @property
    def python(self) -> str:
        """The interpreter on the host that has this package."""

    def command(self, host: str, argv: Sequence[str]) -> list[str]:
        """A command whose standard input and output are those of `argv` on `host`."""


class LocalLauncher:
    @property
    def python(self) -> str:
        return sys.executable

    def command(self, host: str, argv: Sequence[str]) -> list[str]:
        return list(argv)


def module_command(launcher: Launcher, host: str, module: str) -> list[str]:
    return launcher.command(host, [launcher.python, "-m", module])


def local_host() -> str:
    return socket.gethostname().partition(".")[0] or "localhost"
