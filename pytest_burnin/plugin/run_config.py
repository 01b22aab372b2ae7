"""The `burnin` fixture: what was settled before the run."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_burnin.spec import gates
from pytest_burnin.spec.layer import Length
from pytest_burnin.spec.profile import Durations, Profile


@dataclass(frozen=True)
class Burnin:
    profile: Profile
    length: Length
    seed: int
    selected_gates: tuple[str, ...]  # those that will be judged: not left out, and not waived
    stagger: float | None = None  # the share of a cycle by which its power steps are put off

    @property
    def durations(self) -> Durations:
        return self.profile.lengths[self.length]

    def selected_keys(self, pattern: str) -> list[str]:
        """So that a shared load can leave out the work that no selected gate reads."""
        return list(dict.fromkeys(map(gates.key_of, gates.matching(pattern, self.selected_gates))))
