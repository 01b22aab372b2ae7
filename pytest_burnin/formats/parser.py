"""What every parser has in common."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

MOST_KEPT = 10_000  # of any one thing, so that memory stays flat on a huge file
MOST_DOCUMENT_CHARACTERS = 16 * 2**20

_NUMBER = re.compile(r"[-+]?\d{1,30}(\.\d{0,30})?([eE][-+]?\d{1,3})?", re.ASCII)


def number(word: str) -> float | None:
    return float(word) if _NUMBER.fullmatch(word) and math.isfinite(float(word)) else None


def excerpt(line: str) -> str:
    return " ".join(line[:2000].split())[:300]


class Parser(ABC):
    """Takes one line at a time, and ignores the lines that are not its own."""

    kind: ClassVar[str]
    cues: ClassVar[tuple[str, ...]]  # its output cannot begin in a block that has none of these

    def __init__(self) -> None:
        self.recognised = False

    def wants(self, block: str) -> bool:
        return self.recognised or any(cue in block for cue in self.cues)

    @abstractmethod
    def feed(self, line: str) -> None: ...

    def close(self) -> None:  # noqa: B027
        """There are no more lines."""

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """The headline values, as JSON. What was not reported is None."""
