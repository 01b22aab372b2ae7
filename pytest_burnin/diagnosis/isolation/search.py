"""What a search for guilty parts asks, is told, and concludes."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass

Group = tuple[str, ...]
Answer = bool | None  # good, bad, or not measured


@dataclass
class Isolation:
    """Each item is in exactly one of `guilty`, `cleared` and `unexplained`."""

    guilty: list[str]
    leaves: list[str]  # the leaf or its uplinks; an item is never guilty for its leaf's fault
    cleared: list[str]  # shown to work, if only within their own leaf when that is in `leaves`
    unexplained: list[str]
    rounds: int


# Yields one round of disjoint groups, and is sent an answer for each.
Search = Generator[list[Group], list[Answer], Isolation]
