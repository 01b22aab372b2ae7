"""Where a BMC is, how to log in to it, and whose turn it is to ask."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import re
import threading
import time
from collections.abc import Iterator

from pytest_burnin.results.faults import CannotJudge
from pytest_burnin.results.printable import marked_encoding
from pytest_burnin.spec.facility import Login

_ADDRESS = re.compile(r"(?:\[([^\]]+)\]|([\w.-]{1,253}))(?::(\d{1,5}))?", re.ASCII)
# Some BMCs refuse a good password now and then. More tries in a row could lock the account.
SECONDS_AFTER_A_STRAY_REFUSAL = (2.0, 30.0)


class ResourceProblem(CannotJudge):
    """One resource cannot be read. The rest of the service may still answer."""


class Secret:
    """Hidden from tracebacks that show locals. Never hold `reveal()` in a frame that can raise."""

    __slots__ = ("_value",)

    def __init__(self, value: bytes) -> None:
        self._value = value

    def __repr__(self) -> str:
        return "<hidden>"

    def reveal(self) -> bytes:
        return self._value


def login_of(own: Login, fallback: Login | None) -> Login:
    """What a feed or a switch does not say for itself, it takes from the BMCs."""
    keys = {key: getattr(own, key) for key in Login.model_fields}
    if fallback:
        # Another user's password would only count towards a lock-out.
        shared = not (own.password_env or own.password_file) and own.user in (None, fallback.user)
        taken = ["password_env", "password_file"] if shared else []
        if own.verify_tls is None and not own.ca_file:
            # Trusting any certificate with the BMCs' password says nothing of another password.
            taken += ["ca_file", "verify_tls"] if shared else ["ca_file"]
        keys |= {key: getattr(fallback, key) for key in taken}
        keys["user"] = own.user or fallback.user
    return Login(**{key: value for key, value in keys.items() if value is not None})


def credentials(login: Login) -> tuple[str, Secret]:
    password = _password(login)
    if isinstance(password, str):
        raise CannotJudge(password, signature="bmc.no_password")
    if not login.user:
        raise CannotJudge("The inventory names no user; set `user`.", signature="bmc.no_password")
    return login.user, password


def _password(login: Login) -> Secret | str:
    """The password, or why there is none. It never raises, to stay out of tracebacks."""
    if login.password_env:
        source = f"The variable {login.password_env}"
        written = os.fsencode(os.environ.get(login.password_env, ""))
        if not written:
            return f"{source} is not set; export the password in it."
    elif login.password_file:
        source = f"The file {login.password_file}"
        try:
            # A named pipe with no writer would block for ever.
            with open(os.open(login.password_file, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                written = file.read(4096) or b""
        except OSError as error:
            return f"{source} cannot be read ({error.strerror}); correct `password_file`."
    else:
        return "The inventory names no password; set `password_env` or `password_file`."
    if encoding := marked_encoding(written):
        written = written.decode(encoding, "replace").encode()
    written = written.rstrip(b"\r\n")
    if not written or re.search(b"[\0\r\n]", written):
        return f"{source} must hold the password alone, on one line."
    return Secret(written)


def host_and_port(address: str) -> tuple[str, int | None]:
    with contextlib.suppress(ValueError):
        return str(ipaddress.IPv6Address(address)), None
    with contextlib.suppress(ValueError):
        if (match := _ADDRESS.fullmatch(address)) and 0 < int(match[3] or 1) < 2**16:
            host = match[2] or str(ipaddress.IPv6Address(match[1]))
            return host, int(match[3]) if match[3] else None
    raise bad_address()


def bad_address() -> CannotJudge:
    return CannotJudge(
        "Its address is not a host, host:port or [IPv6]:port; correct it in the inventory.",
        signature="bmc.bad_address",
    )


def too_slow() -> CannotJudge:
    return CannotJudge(
        "It did not finish answering in time; check the management network, or restart it.",
        signature="bmc.unreachable",
    )


def bad_answer(problem: str) -> ResourceProblem:
    return ResourceProblem(
        f"{problem}; check the address and the protocol, or update its firmware.",
        signature="bmc.bad_answer",
    )


def log_full(log: str, *, disabled: bool = False) -> CannotJudge:
    state, fix = ("disabled", "enable it") if disabled else ("full", "save it and clear it")
    return CannotJudge(
        f"Its event log {log} is {state}, so a fault would leave no entry; {fix}.",
        signature="bmc.log_full",
    )


class Turns:
    """One request at a time, so that no second login is on its way when the first is refused."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._refusal = ""
        self._pauses_left: list[float] = []
        self._quiet_until = 0.0

    @contextlib.contextmanager
    def take(self, deadline: float) -> Iterator[None]:
        left = deadline - time.monotonic()
        if left <= 0 or not self._lock.acquire(timeout=left):
            raise too_slow()
        try:
            self.check()
            if self._quiet_until > deadline:
                raise CannotJudge(
                    "It turns requests away for now; see what else is polling it, or restart it.",
                    signature="bmc.unreachable",
                )
            time.sleep(max(0, self._quiet_until - time.monotonic()))
            yield
        finally:
            self._lock.release()

    def check(self) -> None:
        if self._refusal:
            raise CannotJudge(self._refusal, signature="bmc.login_refused")

    def hold_off(self, seconds: float) -> None:
        self._quiet_until = time.monotonic() + seconds

    def accepted(self) -> None:
        self._pauses_left = list(SECONDS_AFTER_A_STRAY_REFUSAL)

    @property
    def is_trusted(self) -> bool:
        """The latest login was accepted."""
        return len(self._pauses_left) == len(SECONDS_AFTER_A_STRAY_REFUSAL)

    def forgive(self) -> bool:
        """Whether a refused login may be tried again. One that never worked may not."""
        if not self._pauses_left:
            return False
        self.hold_off(self._pauses_left.pop(0))
        return True

    def refused(self, problem: str) -> CannotJudge:
        self._refusal = (
            f"{problem}; check the user, the password and that the account is not locked. "
            "It is not tried again, since that could lock the account."
        )
        return CannotJudge(self._refusal, signature="bmc.login_refused")
