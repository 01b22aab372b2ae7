"""One job over a whole rack or cluster, run again until no server is found to spoil it."""

from __future__ import annotations

from abc import ABC, abstractmethod

from pytest_burnin.checks.collectives.bisect_nodes import CulpritSearch
from pytest_burnin.checks.collectives.busbw_model import ExpectedSpeed
from pytest_burnin.checks.collectives.collective_run import Trial
from pytest_burnin.diagnosis.crashes.rank_failure import BROKEN
from pytest_burnin.results.faults import CannotJudge, Fault, Finding, TooFewServers
from pytest_burnin.targets.group.fixtures import Group
from pytest_burnin.targets.group.node import Member

_MOST_ATTEMPTS = 12  # each costs a server, and so many that fail one by one share a cause


class WholeJob(ABC):
    def __init__(self, group: Group, kind: str, wrong_as: str, expected: ExpectedSpeed) -> None:
        self._group, self._kind, self._expected = group, kind, expected
        self._search = CulpritSearch(group, kind, wrong_as, self._measure, expected)
        self._last: Trial | None = None

    @abstractmethod
    def _measure(self, subsets: list[list[Member]], seconds: float) -> list[Trial]: ...

    def _run(self, seconds: float) -> None:
        try:
            for _ in range(_MOST_ATTEMPTS):
                trial, again = self._search.attempt(seconds)
                self._last = None if again else trial
                if not again or len(self._group) < 2:
                    break
        finally:
            self._search.attach_evidence()

    @property
    def _trial(self) -> Trial:
        """The one on the servers that are left."""
        name = self._group.name
        if wrong := self._search.unexplained_wrong():
            raise Fault.of(wrong)
        if not self._last and len(self._group) < 2:
            raise TooFewServers(f"too few servers were left for the {self._kind}")
        if not self._last:
            problem = (
                f"servers were set aside in each of {_MOST_ATTEMPTS} tries at the {self._kind}"
            )
            raise CannotJudge(f"{problem}; look for what they share", signature=BROKEN)
        if self._last.broke:
            problem = (
                f"the {self._kind} broke off, and the cause is not isolated; {self._last.broke}"
            )
            raise Fault.of([Finding("error", BROKEN, f"{name}: {problem}", [name])])
        return self._last

    @property
    def checked(self) -> int | None:
        return self._last.checked if self._last else None

    @property
    def wrong(self) -> int:
        return int(bool(self._trial.wrong))
