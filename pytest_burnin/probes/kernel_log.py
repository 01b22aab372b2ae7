"""What the kernel logs from a given moment on."""

from __future__ import annotations

import os
from collections import deque

from pytest_burnin.probes import host

_LINES_KEPT = 5000  # at each end: the first lines hold the cause, the last ones the outcome
_READS_AT_ONCE = 2000


class KernelLog:
    """Reads /dev/kmsg without blocking, and without clearing it."""

    def __init__(self) -> None:
        self._first: list[str] = []
        self._last: deque[str] = deque(maxlen=_LINES_KEPT)
        self._count = 0
        self._file: int | None = None
        self._problem = ""
        try:
            self._file = os.open(host.ROOT / "dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(self._file, 0, os.SEEK_END)
        except OSError as error:
            self._problem = f"The kernel log could not be read: /dev/kmsg: {error.strerror}."

    def catch_up(self) -> None:
        for _ in range(_READS_AT_ONCE):
            try:
                record = b"" if self._file is None else os.read(self._file, 8192)
            except BrokenPipeError:  # the ring overran this reader
                record = b"0,0,0;(some messages were lost)"
            except OSError:
                return
            if not record:
                return
            header, _, text = record.decode(errors="replace").partition(";")
            microseconds = [*header.split(","), "", ""][2]
            seconds = int(microseconds) / 1e6 if microseconds.isdigit() else 0
            line = f"[{seconds:12.6f}] " + text.partition("\n")[0]
            self._count += 1
            (self._first if len(self._first) < _LINES_KEPT else self._last).append(line)

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)

    def text(self) -> str:
        self.catch_up()
        dropped = self._count - len(self._first) - len(self._last)
        gap = [f"({dropped} lines left out)"] if dropped else []
        text = "\n".join([*self._first, *gap, *self._last])
        return text or self._problem or "The kernel logged nothing during this load."
