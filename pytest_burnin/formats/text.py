"""Saved output as clean text, in blocks of bounded size, however it was saved."""

from __future__ import annotations

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from pytest_burnin.results.printable import marked_encoding

_BLOCK_CHARACTERS = 2**20  # also the longest line
_MOST_EXPANSION = 200  # logs shrink by 5 to 50 times
_EXPANSION_COUNTS_FROM = 4 * 2**20
_ESCAPE = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_MPI_TAG = re.compile(r"\[\d{1,10},\d{1,10}\]<std(out|err)>:")


class PastLimit(Exception):
    """The input is refused from here on."""


class _Replayed(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, stream: BinaryIO | gzip.GzipFile) -> None:
        # gzip's `read` drops what it has decompressed when it meets damage; `read1` does not.
        self._read_some = getattr(stream, "read1", stream.read)
        self.first_bytes = self._unread = stream.read(4)
        self.count = 0  # of the bytes that were read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data, self._unread = self._unread or self._read_some(len(buffer)), b""
        buffer[: len(data)] = data
        self.count += len(data)
        return len(data)


def blocks(stream: BinaryIO) -> Iterator[str]:
    """Whole lines. A carriage return ends a line too.

    Input that is damaged, cut short or past a limit raises, after yielding what came before.
    """
    source = saved = _Replayed(stream)
    if source.first_bytes.startswith(b"\x1f\x8b"):
        source = _Replayed(gzip.GzipFile(fileobj=io.BufferedReader(source)))
    codec = codecs.getincrementaldecoder(marked_encoding(source.first_bytes) or "utf-8")
    decoder = io.IncrementalNewlineDecoder(codec("replace"), translate=True)
    pending = ""
    try:
        while chunk := source.read(io.DEFAULT_BUFFER_SIZE):
            pending += decoder.decode(chunk)
            if len(pending) >= _BLOCK_CHARACTERS:
                if not (end := pending.rfind("\n") + 1):
                    pending = ""
                    raise PastLimit("it has a line of over a million characters")
                block, pending = pending[:end], pending[end:]
                yield _clean(block)
            if source.count > max(_EXPANSION_COUNTS_FROM, _MOST_EXPANSION * saved.count):
                raise PastLimit(
                    f"it unpacks to over {_MOST_EXPANSION} times its size; "
                    "if it is really a log, pipe it in through zcat"
                )
    except Exception:
        yield _clean(pending)
        raise
    yield _clean(pending + decoder.decode(b"", final=True))


def _clean(block: str) -> str:
    return (
        _MPI_TAG.sub("", _ESCAPE.sub("", block))
        .replace("\N{NO-BREAK SPACE}", " ")
        .replace("\0", " ")
    )
