"""A launcher turns (host, argv) into a command line that runs argv on that host."""

from __future__ import annotations

import shlex
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from pytest_burnin.spec.inventory import LauncherSpec


class Launcher(Protocol):
    @property
    def python(self) -> str:
        """The interpreter on the host that has this package."""

    def command(self, host: str, argv: Sequence[str]) -> list[str]:
        """A command whose standard input and output are those of `argv` on `host`."""

    def obstacle(self, host: str) -> str | None:
        """Why `host` cannot be reached, where that is known without trying."""


class _NoForesight:
    def obstacle(self, host: str) -> str | None:
        return None


class LocalLauncher(_NoForesight):
    @property
    def python(self) -> str:
        return sys.executable

    def command(self, host: str, argv: Sequence[str]) -> list[str]:
        return list(argv)


@dataclass(frozen=True)
class SshLauncher(_NoForesight):
    """OpenSSH, with the user's own configuration and host-key checks."""

    python: str
    options: Sequence[str] = ()

    def command(self, host: str, argv: Sequence[str]) -> list[str]:
        # For each of ssh's options, the first value wins. A login starts in the home folder.
        never_ask = ["-T", "-o", "BatchMode=yes"]
        patience = ["-o", "ConnectTimeout=15", "-o", "ServerAliveInterval=15"]
        remote = shlex.join([argv[0].removeprefix("~/"), *argv[1:]])
        return ["ssh", *never_ask, *self.options, *patience, "--", host, remote]


@dataclass(frozen=True)
class CommandLauncher(_NoForesight):
    """The user's own words, such as `kubectl exec -i {host} --`. No shell reads them."""

    python: str
    template: Sequence[str]

    def command(self, host: str, argv: Sequence[str]) -> list[str]:
        return [*(word.replace("{host}", host) for word in self.template), *argv]


def launcher_for(spec: LauncherSpec) -> Launcher:
    if spec.kind == "local":
        return CommandLauncher(spec.python, ()) if spec.python else LocalLauncher()
    python = spec.python or "python3"
    if spec.kind == "slurm":
        from pytest_burnin.launch.slurm import SlurmLauncher

        placement = spec.model_dump(
            include={"partition", "account", "reservation"}, exclude_none=True
        )
        return SlurmLauncher(python, placement, spec.options)
    return (
        SshLauncher(python, spec.options)
        if spec.kind == "ssh"
        else CommandLauncher(python, spec.command)
    )


def module_command(launcher: Launcher, host: str, module: str) -> list[str]:
    return launcher.command(host, [launcher.python, "-m", module])


def local_host() -> str:
    return socket.gethostname().partition(".")[0] or "localhost"
