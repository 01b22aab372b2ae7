"""One job over a whole rack or cluster, run again until no server is found to spoil it."""

from __future__ import annotations

from typing import Any

from pytest_burnin.checks.collectives.bisect_nodes import NodeSearch
from pytest_burnin.checks.collectives.busbw_model import ExpectedSpeed
from pytest_burnin.checks.collectives.collective_run import Trial, trial_of
from pytest_burnin.diagnosis.crashes.rank_failure import BROKEN
from pytest_burnin.results.faults import CannotJudge, Fault, Finding, TooFewServers
from pytest_burnin.targets.group.distributed_job import Job, run_jobs
from pytest_burnin.targets.group.fixtures import Group
from pytest_burnin.targets.group.node import Node
from pytest_burnin.targets.workload_run import Workload

_MOST_ATTEMPTS = 12  # each costs a server, and so many that fail one by one share a cause


def run_job(
    group: Group,
    signature: str,
    workload: Workload,
    /,
    *,
    timeout: float | None = None,
    hang_after: float | None = None,
    **arguments: Any,
) -> JobResults:
    """As `group.job`, for a workload whose ranks each return how many results they got wrong.

    If any did, or the job breaks, it is run on subsets of the servers. The server at fault is
    excluded, with this `signature` for a wrong result, and the rest run the job again.
    """

    def measure(subsets: list[list[Node]], _: float) -> list[Trial]:
        jobs = [Job(each, workload, arguments, timeout, hang_after) for each in subsets]
        run_jobs(group, jobs)
        return [trial_of(job, _describe_count) for job in jobs]

    search = NodeSearch(group, "job", signature, measure, ExpectedSpeed(group, None, False))
    return JobResults(search, run_until_clean(search, seconds=0))


def _describe_count(wrong: object) -> str | None:
    if not isinstance(wrong, int) or isinstance(wrong, bool) or wrong < 0:
        raise TypeError(f"each rank must return its count of wrong results, not {wrong!r:.60}")
    return f"one counted {wrong:,}" if wrong else None


def run_until_clean(search: NodeSearch, seconds: float) -> Trial | None:
    """The run after which no server was excluded, if there was one."""
    try:
        for _ in range(_MOST_ATTEMPTS):
            trial, again = search.attempt(seconds)
            if not again:
                return trial
            if len(search.group) < 2:
                break
    finally:
        search.attach_evidence()
    return None


class JobResults:
    def __init__(self, search: NodeSearch, last: Trial | None) -> None:
        self._search, self._last = search, last
        self._group, self._kind, self._expected = search.group, search.what, search.expected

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
