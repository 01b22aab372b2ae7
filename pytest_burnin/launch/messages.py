"""JSON lines between a parent and its child, marked so that stray output does no harm."""

from __future__ import annotations

import json
import os
import select
import threading
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from pytest_burnin.results.plain import fields_of

# Data inside a message that `protocols` does not spell out: what was read from hardware, or the
# fields of a record.
Message = dict[str, Any]

# By default nothing can be sent or read. `typing` has defaults only from Python 3.13.
if TYPE_CHECKING:
    import typing_extensions

    Sent = typing_extensions.TypeVar("Sent", contravariant=True, default=NoReturn)
    Heard = typing_extensions.TypeVar("Heard", covariant=True, default=object)
else:
    Sent, Heard = TypeVar("Sent"), TypeVar("Heard")

_MARK = b"@burnin "


def encode(message: object) -> bytes:
    text = json.dumps(message, ensure_ascii=False, default=fields_of)
    return _MARK + text.encode(errors="replace") + b"\n"


def decode(line: bytes) -> Any:
    """None for a line that is not a message, such as a login banner.

    The reader gives a message its type unchecked, since both ends run the same build.
    """
    _, mark, body = line.partition(_MARK)
    try:
        message = json.loads(body) if mark else None
    except ValueError:
        return None
    return message if isinstance(message, dict) else None


class Parent(Generic[Sent, Heard]):
    """The child's end. It keeps standard input and output for itself, so that nothing else in
    the process can read or garble a message; what others print goes to standard error."""

    def __init__(self) -> None:
        self._input = os.dup(0)
        self._unread = bytearray()
        self.output = os.fdopen(os.dup(1), "wb")
        self._lock = threading.Lock()
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)

    def fileno(self) -> int:
        return self._input

    def has_spoken(self, patience: float = 0) -> bool:
        """Whether the parent has sent a message, or hung up."""
        return b"\n" in self._unread or bool(select.select([self], [], [], patience)[0])

    def receive(self) -> Heard | None:
        """The next message, or None once the parent has hung up or died."""
        while b"\n" not in self._unread and (chunk := os.read(self._input, 2**20)):
            self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\n")
        message: Heard | None = decode(bytes(line))
        return message

    def send(self, message: Sent) -> None:
        line = encode(message)
        with self._lock:
            self.output.write(line)
            self.output.flush()
