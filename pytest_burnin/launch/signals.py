"""Installs a signal handler for the length of a block."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def handling(on_signal: Callable[[int, object], None], *numbers: int) -> Iterator[None]:
    """A signal that is ignored, as under nohup, stays ignored."""
    heard = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, on_signal) for number in heard}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
