"""Finds the devices whose digests of the same seeded work differ from the majority's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Voter = TypeVar("Voter", bound=Hashable)


@dataclass
class Tally(Generic[Voter]):
    agreed: int = 0
    tied: list[int] = field(default_factory=list)
    # Each round that it lost, with a device of that round's majority.
    lost: list[tuple[int, Voter]] = field(default_factory=list)


def vote(digests: Mapping[Voter, Sequence[str]]) -> dict[Voter, Tally[Voter]]:
    """`digests` holds one digest a round for each of several like devices.

    A majority is more than half of those that reached the round, and at least two.
    """
    tallies: dict[Voter, Tally[Voter]] = {voter: Tally() for voter in digests}
    for index in range(max(map(len, digests.values()), default=0)):
        ballots = {voter: own[index] for voter, own in digests.items() if index < len(own)}
        if len(ballots) < 2:
            break
        winner, votes = Counter(ballots.values()).most_common(1)[0]
        witness = next(voter for voter, digest in ballots.items() if digest == winner)
        for voter, digest in ballots.items():
            if 2 * votes <= len(ballots):
                tallies[voter].tied.append(index)
            elif digest == winner:
                tallies[voter].agreed += 1
            else:
                tallies[voter].lost.append((index, witness))
    return tallies
