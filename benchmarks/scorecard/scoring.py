"""What became of each planted fault, and the tables that add it up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

# "near": a part that holds the planted one, such as its server, and no other.
Score = Literal["exact", "near", "wrong", "missed"]
SCORE_COLUMNS = ("Faults", "Caught", "Named exactly", "Not isolated", "Wrong part")


def share(count: int, of: int) -> str:
    """Never rounded up to 100%, or down to 0%."""
    if count in (0, of):
        return "100%" if count else "0"
    return f"{min(max(100 * count / of, 0.1), 99.9):.1f}%"


def score_cells(scores: Sequence[Score]) -> list[str]:
    counts = [len(scores) - scores.count("missed"), *map(scores.count, ("exact", "near", "wrong"))]
    return [f"{len(scores):,}", *(share(count, len(scores)) for count in counts)]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)


def print_scores(title: str, scores: Iterable[tuple[str, Score]]) -> None:
    grouped: dict[str, list[Score]] = defaultdict(list)
    for group, score in scores:
        grouped[group].append(score)
    grouped["All"] = [score for each in grouped.values() for score in each]
    print_table([title, *SCORE_COLUMNS], ([k, *score_cells(v)] for k, v in grouped.items()))


def conclude(targets: dict[str, bool]) -> int:
    for target, is_met in targets.items():
        print(f"target, {target}: {'met' if is_met else 'MISSED'}")
    return 0 if all(targets.values()) else 1
