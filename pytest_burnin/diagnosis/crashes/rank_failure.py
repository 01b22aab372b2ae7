"""When one rank of a job dies or hangs, they all do. This finds those that did it themselves."""

from __future__ import annotations

import signal
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pytest_burnin.diagnosis.crashes import crash_cause
from pytest_burnin.results.faults import Finding
from pytest_burnin.results.numbers import duration

BROKEN = "job.broken"

_MAY_BE_A_PARTNERS = (
    *(crash_cause.CRASHED, crash_cause.HUNG, crash_cause.STOPPED),
    *("load.exception", "load.exited", "nvlink.uncorrected"),
)
_MOST_AT_ONCE = 0.1  # of the servers; more that do the same point to the software


class Rank(NamedTuple):
    host: str
    part: str
    finding: Finding | None  # None: it finished
    ending: Mapping[str, Any] | None  # the agent's account, if its process was started


def culprits(
    ranks: Sequence[Rank], seen: Sequence[Finding], hang_after: float
) -> dict[str, list[Finding]]:
    """By host. `seen` are the hardware faults that were journalled while the job ran."""
    hosts = {rank.host for rank in ranks}
    guilty: dict[str, dict[tuple[str, ...], Finding]] = defaultdict(dict)
    own = [r.finding for r in ranks if r.finding and r.finding.signature not in _MAY_BE_A_PARTNERS]
    for finding in (*seen, *own):
        for host in finding.servers_among(hosts):
            guilty[host].setdefault((finding.signature, *finding.parts), finding)
    if guilty:
        return {host: list(findings.values()) for host, findings in guilty.items()}

    tells: list[Callable[[Mapping[str, Any]], tuple[str, str] | None]] = [
        lambda ending: _stalled(ending, "frozen_for", hang_after, "its process was frozen"),
        _crashed,
        lambda ending: _stalled(ending, "stuck_alone_for", hang_after, "it hung in its own work"),
    ]
    for tell in tells:
        told = [(rank, said) for rank in ranks if rank.ending and (said := tell(rank.ending))]
        if told and _are_few([rank for rank, _ in told], ranks):
            found = defaultdict(list)
            for rank, (signature, words) in told:
                found[rank.host].append(
                    Finding("fail", signature, f"{rank.part}: {words}", [rank.part])
                )
            return dict(found)
    return {}


def _stalled(
    ending: Mapping[str, Any], key: str, hang_after: float, what: str
) -> tuple[str, str] | None:
    if ending["kind"] not in ("hung", "stopped") or not 0 < hang_after / 2 <= ending.get(key, 0):
        return None
    when = f"{duration(ending['seconds'] - ending[key])} into the job"
    return crash_cause.HUNG, f"{what} from {when}, while the other ranks waited for it"


def _crashed(ending: Mapping[str, Any]) -> tuple[str, str] | None:
    """Not by an abort, which is what NCCL does to a good rank whose partner's link has failed."""
    if ending["kind"] == "returned" or ending.get("returncode") == -signal.SIGABRT:
        return None
    finding = crash_cause.explain(ending, shipped=False)
    if finding.signature != crash_cause.CRASHED:
        return None
    return finding.signature, f"{finding.message}, and took the job with it"


def _are_few(suspects: Sequence[Rank], ranks: Sequence[Rank]) -> bool:
    hosts, everyone = {rank.host for rank in suspects}, {rank.host for rank in ranks}
    if len(everyone) == 1:
        return len(suspects) == 1
    return len(hosts) <= max(1, _MOST_AT_ONCE * len(everyone))


def first_symptom(ranks: Sequence[Rank]) -> str:
    troubled = [
        (rank.finding, (rank.ending or {}).get("seconds", 0)) for rank in ranks if rank.finding
    ]
    if not troubled:
        return "one of its servers had been set aside"
    first, _ = min(troubled, key=lambda each: (each[0].signature == crash_cause.STOPPED, each[1]))
    return first.message
