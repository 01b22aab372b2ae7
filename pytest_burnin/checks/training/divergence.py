"""Decides, from like devices' runs of the same training, which of them trained wrongly."""

from __future__ import annotations

import hashlib
import itertools
import math
import struct
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict, TypeVar

from pytest_burnin.results.numbers import number

Voter = TypeVar("Voter", bound=Hashable)

NOT_DETERMINISTIC = "training.not_deterministic"

_MOST_RUNS = 3
_SKETCHES = 64
# Every step runs the same kernels, so one that is not deterministic shows long before this.
STEPS_THAT_PROVE_DETERMINISM = 20


class Run(TypedDict):
    """None stands for what was not finite."""

    digests: list[str]  # one for each step
    losses: list[float | None]
    sketches: list[list[float] | None]  # of the weights, at `sketched_steps`


class Measured(TypedDict):
    against: str  # the other device's digest of that step
    wrong: int
    elements: int
    gradient_error: float | None  # as a share of the norm; None if it is not finite


class Parting(TypedDict):
    """The first tensor in which two runs differ. Steps count from 1."""

    step: int
    tensor: str
    measured: Measured | None


class Training(TypedDict):
    work: str  # what must be alike for two devices to get the same bits
    runs: list[Run]
    partings: list[Parting]


@dataclass(frozen=True)
class Comparison:
    kind: Literal["agrees", "outvoted", "unsteady", "tied", "not_deterministic", "not_finite"]
    run: Run  # the run that is judged
    reference: Run  # the right one if that is known, and else one that differs

    @property
    def step(self) -> int:
        return first_difference(self.run, self.reference)


def step_digest(digests: Sequence[int]) -> str:
    return hashlib.sha256(struct.pack(f"<{len(digests)}q", *digests)).hexdigest()[:16]


def sketched_steps(steps: int) -> list[int]:
    stride = math.ceil(steps / _SKETCHES)
    return [*range(stride, steps, stride), steps]


def first_difference(one: Run, other: Run) -> int:
    """The step, or 0 if there is none."""
    pairs = itertools.zip_longest(one["digests"], other["digests"])
    return next((step for step, (a, b) in enumerate(pairs, 1) if a != b), 0)


def _same(one: Run, other: Run) -> bool:
    return one["digests"] == other["digests"]


def _commonest(runs: Sequence[Run], more_than: float) -> Run | None:
    return next((a for a in runs if sum(_same(a, b) for b in runs) > more_than), None)


def _majority(runs: Sequence[Run]) -> Run | None:
    return _commonest(runs, max(1, len(runs) / 2))


def needs_another(runs: Sequence[Run]) -> bool:
    """Whether a device that no vote can judge must train again."""
    return len(runs) < _MOST_RUNS and not _commonest(runs, 1)


def must_repeat(runs: Mapping[Voter, Sequence[Run]]) -> list[Voter]:
    """The devices that have neither a majority nor a run of their own to be compared with."""
    if _majority([own[0] for own in runs.values()]):
        return []
    return [voter for voter, own in runs.items() if len(own) < 2]


def compare(runs: Mapping[Voter, Sequence[Run]]) -> dict[Voter, Comparison]:
    """For like devices, of which none `must_repeat`."""
    if truth := _majority([own[0] for own in runs.values()]):
        comparisons = {voter: _against(own, truth, "outvoted") for voter, own in runs.items()}
    else:
        comparisons = _by_their_repeats(runs)
    # Bits that agree prove nothing once they are NaN, and such a run cannot prove another wrong.
    if spoilt := [
        r.run for r in comparisons.values() if r.kind == "agrees" and not _is_finite(r.run)
    ]:
        return dict.fromkeys(runs, Comparison("not_finite", spoilt[0], spoilt[0]))
    return comparisons


def _is_finite(run: Run) -> bool:
    return None not in run["losses"] and None not in run["sketches"]


def _earliest_to_differ(own: Sequence[Run], reference: Run) -> Run | None:
    odd = [run for run in own if not _same(run, reference)]
    return min(odd, key=lambda run: first_difference(run, reference), default=None)


def _against(own: Sequence[Run], truth: Run, kind: Literal["outvoted", "unsteady"]) -> Comparison:
    odd = _earliest_to_differ(own, truth)
    return Comparison(kind, odd, truth) if odd else Comparison("agrees", own[0], truth)


def _by_their_repeats(runs: Mapping[Voter, Sequence[Run]]) -> dict[Voter, Comparison]:
    repeated = {voter: run for voter, own in runs.items() if (run := _commonest(own, 1))}
    unsteady = {
        voter: comparison
        for voter, own in runs.items()
        if (comparison := _against(own, repeated.get(voter, own[-1]), "unsteady")).kind != "agrees"
    }
    if len(runs) > 1:
        is_the_set_up = 2 * len(unsteady) > len(runs)
    else:  # libraries choose their kernels in the first step, so that one proves nothing
        needed = 1 if repeated else STEPS_THAT_PROVE_DETERMINISM
        is_the_set_up = any(comparison.step <= needed for comparison in unsteady.values())
    if is_the_set_up:
        first = min(unsteady.values(), key=lambda comparison: comparison.step)
        shown = {voter: unsteady.get(voter, first) for voter in runs}
        return {v: Comparison("not_deterministic", r.run, r.reference) for v, r in shown.items()}

    candidates = list(repeated.values())
    truth = _commonest(candidates, len(candidates) / 2)
    comparisons = {}
    for voter, own in runs.items():
        if truth:
            comparisons[voter] = _against(
                own, truth, "unsteady" if voter in unsteady else "outvoted"
            )
        elif voter in unsteady:
            comparisons[voter] = unsteady[voter]
        else:
            comparisons[voter] = Comparison(
                "tied", own[0], _earliest_to_differ(candidates, own[0]) or own[0]
            )
    return comparisons


def drift(run: Run, reference: Run) -> dict[int, float]:
    """By step: about how far the weights lie apart, as a share of their norm."""
    steps = sketched_steps(len(run["digests"]))
    sketches = zip(steps, run["sketches"], reference["sketches"], strict=True)
    return {step: math.dist(own, theirs) for step, own, theirs in sketches if own and theirs}


def _percent(share: float) -> str:
    return f"{number(100 * share, 2)}%"


def _parting(comparison: Comparison, partings: Sequence[Parting]) -> Parting | None:
    step = comparison.step
    return next((parting for parting in partings if parting["step"] == step), None)


def _where(comparison: Comparison, partings: Sequence[Parting]) -> str:
    parting = _parting(comparison, partings)
    place = f"step {comparison.step:,} of {len(comparison.run['digests']):,}"
    return f"{place}, in {parting['tensor']}" if parting else place


def describe_failure(
    comparison: Comparison, partings: Sequence[Parting], healthy: str | None
) -> str:
    """`healthy` names a device whose run is the comparison's reference."""
    whose = f"{healthy}'s" if healthy else "its own replay"
    clauses = [f"its training first differed from {whose} at {_where(comparison, partings)}"]
    parting = _parting(comparison, partings)
    measured = parting["measured"] if parting else None
    if measured and measured["against"] == comparison.reference["digests"][comparison.step - 1]:
        wrong, elements, error = measured["wrong"], measured["elements"], measured["gradient_error"]
        clauses[0] += f": {wrong:,} of {elements:,} elements ({_percent(wrong / elements)})"
        how = "not finite" if error is None else f"off by {_percent(error)} of their norm"
        clauses.append(f"that step's gradients were {how}")
    losses = zip(comparison.run["losses"], comparison.reference["losses"], strict=True)
    gaps = [abs(own / theirs - 1) for own, theirs in losses if own and theirs]
    if None in comparison.run["losses"]:
        clauses.append(
            f"its loss was not finite at step {comparison.run['losses'].index(None) + 1:,}"
        )
    elif gaps:
        clauses.append(f"its loss was off by at most {_percent(max(gaps))}")
    if ended := drift(comparison.run, comparison.reference).get(len(comparison.run["digests"])):
        clauses.append(f"its weights ended about {_percent(ended)} of their norm away")
    return "; ".join(clauses)


def describe_parting(parting: Parting) -> str:
    """All that is known while the run goes on."""
    said = f"its training first differed from the majority's at step {parting['step']:,}"
    said += f", in {parting['tensor']}"
    if measured := parting["measured"]:
        said += f": {measured['wrong']:,} of {measured['elements']:,} elements"
    return said


def describe_doubt(
    comparison: Comparison, partings: Sequence[Parting], alone: bool
) -> tuple[str, str]:
    """The signature and the message, when a device is neither cleared nor blamed."""
    if comparison.kind == "not_finite":
        return "training.not_finite", (
            "the runs that agree reached NaN or infinity, so they prove nothing and blame no "
            "device; try another --burnin-seed, and another server"
        )
    if comparison.kind == "tied":
        return "training.vote_tied", (
            f"its training repeats, and so does another device's, but they differ from "
            f"{_where(comparison, partings)}; one is wrong, but which is not isolated without "
            "a vote among servers"
        )
    who = "it does" if alone else "most devices do"
    return NOT_DETERMINISTIC, (
        f"{who} not get the same bits in a replay, from {_where(comparison, partings)}; that looks "
        "like a set-up that is not deterministic, so no device is blamed; try the same "
        "torch and driver on a server that is known to be good"
    )
