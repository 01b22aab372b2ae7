"""Reads /dev/kmsg without blocking, and without clearing it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from pytest_burnin.probes import host


class Record(NamedTuple):
    sequence: int  # a jump means that the kernel overwrote records before they were read
    line: str


class KernelLogReader:
    def __init__(self) -> None:
        self.problem: str | None = None
        self._file: int | None = None
        self._unfinished = b""
        try:
            self._file = os.open(host.ROOT / "dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            self.problem = f"/dev/kmsg: {error.strerror}"

    def records(self, most_reads: int) -> Iterator[Record]:
        """Those not yet read, from the oldest that the kernel still has."""
        for _ in range(most_reads):
            try:
                chunk = b"" if self._file is None else os.read(self._file, 8192)
            except BrokenPipeError:  # the ring overran this reader
                continue
            except BlockingIOError:
                return
            except OSError as error:
                self.problem = f"/dev/kmsg: {error.strerror}"
                return
            if not chunk:
                return
            *lines, self._unfinished = (self._unfinished[-8192:] + chunk).split(b"\n")
            for line in lines:
                header, _, text = line.decode(errors="replace").partition(";")
                _, sequence, microseconds, *_ = [*header.split(","), "", ""]
                if sequence.isdecimal() and microseconds.isdecimal():
                    yield Record(int(sequence), f"[{int(microseconds) / 1e6:12.6f}] {text}")

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None


def problem() -> str | None:
    """Why this account cannot read the log. A container may be given an empty one."""
    reader = KernelLogReader()
    is_empty = next(reader.records(10), None) is None
    reader.close()
    return reader.problem or ("/dev/kmsg is empty" if is_empty else None)
