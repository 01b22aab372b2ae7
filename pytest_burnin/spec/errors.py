"""Refusals of bad input that name the file, the line and the likely fix."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class SpecError(Exception):
    def __init__(self, where: str, problem: str) -> None:
        super().__init__(f"{where}: {problem}")


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turns a failed write into a refusal that names `path`."""
    try:
        yield
    except OSError as error:
        raise SpecError(str(path), f"cannot be written: {error.strerror}") from None


def likely_meant(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """The nearest of `known` as a question; else `otherwise`, or all of them."""
    known = sorted(known)
    if longer := [name for name in known if name.startswith(f"{word.lower()}-")]:
        return f"did you mean {' or '.join(map(repr, longer))}?"
    if close := difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.65):
        return f"did you mean {close[0]!r}?"
    return otherwise or f"use one of: {', '.join(known)}"
