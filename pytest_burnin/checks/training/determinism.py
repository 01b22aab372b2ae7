"""The same training on each of a server's GPUs, and what comparing the runs showed."""

from __future__ import annotations

import base64
import hashlib
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from pytest_burnin.checks.training import divergence
from pytest_burnin.checks.training.declaration import TRAIN
from pytest_burnin.checks.training.divergence import (
    Comparison,
    Run,
    Training,
    describe_doubt,
    describe_failure,
)
from pytest_burnin.results.evidence import DRIFT_FILE, Evidence
from pytest_burnin.results.faults import CannotJudge, Fault
from pytest_burnin.results.numbers import counted, number
from pytest_burnin.results.records import Reading, Unmeasured
from pytest_burnin.targets.gpus import Gpu, Gpus, PerGpu
from pytest_burnin.targets.workload_run import SET_UP_SECONDS

_STRETCHES = 64
_MARK_LENGTH = 2  # 12 bits, so once in 4,096 the stretch named is one too late


def _marked_steps(steps: int) -> list[int]:
    """Closer together at the start, where a GPU that is always wrong shows."""
    stride = math.ceil(steps / _STRETCHES)
    early = (2**power for power in range(stride.bit_length()))
    return sorted({*early, *range(stride, steps, stride), steps})


def vote_digest(digests: Sequence[str]) -> str:
    """A short mark of all that came before each marked step, and a strong hash of the whole."""
    so_far, marks, done = hashlib.sha256(), "", 0
    for step in _marked_steps(len(digests)):
        so_far.update("".join(digests[done:step]).encode())
        marks += base64.b64encode(so_far.digest()).decode()[:_MARK_LENGTH]
        done = step
    return f"{len(digests)} {marks} {so_far.hexdigest()[:32]}"


def where_they_part(one: str, other: str) -> str:
    (steps, ours, _), (_, theirs, _) = one.split(), other.split()
    first = last = 0
    for place, step in enumerate(_marked_steps(int(steps))):
        first, last = last + 1, step
        mark = slice(place * _MARK_LENGTH, (place + 1) * _MARK_LENGTH)
        if ours[mark] != theirs[mark]:
            break
    return f"first at step {last:,}" if first == last else f"first in steps {first:,} to {last:,}"


_MOST_SECONDS_PER_STEP = 30.0  # for three runs; a hang is found long before, by its silence
_BLAMED = ("outvoted", "unsteady")


def _train(gpus: Gpus, repeat: bool) -> PerGpu[Training]:
    durations = gpus.access.durations
    return gpus.load(
        TRAIN,
        {"steps": durations.training_steps, "repeat": repeat},
        timeout=durations.training_steps * _MOST_SECONDS_PER_STEP + SET_UP_SECONDS,
        hang_after=durations.hang_after,
    )


def _alike(results: PerGpu[Training]) -> list[dict[Gpu, list[Run]]]:
    alike: dict[object, dict[Gpu, list[Run]]] = defaultdict(dict)
    for gpu, result in results.without_faults().items():
        alike[gpu.model, result["work"]][gpu] = result["runs"]
    return list(alike.values())


def run_training(gpus: Gpus) -> TrainingResults:
    """Train on every GPU, and again on each that has no partner to be compared with."""
    results = _train(gpus, repeat=False)
    # A GPU's partner can be lost after the last step, too late for the workload to know.
    while unproven := [gpu for runs in _alike(results) for gpu in divergence.must_repeat(runs)]:
        for gpu, again in _train(Gpus(gpus.access, unproven), repeat=True).items():
            if not isinstance(again, Fault) and not isinstance(first := results[gpu], Fault):
                again["runs"] = [*first["runs"], *again["runs"]]
                again["partings"] = [*first["partings"], *again["partings"]]
            results[gpu] = again
    return TrainingResults(results, gpus.access.observer.evidence)


class TrainingResults:
    def __init__(self, results: PerGpu[Training], evidence: Evidence) -> None:
        self._results, self._evidence = results, evidence
        self._comparisons = {
            gpu: comparison
            for runs in _alike(results)
            for gpu, comparison in divergence.compare(runs).items()
        }

    def differing(self) -> PerGpu[Reading]:
        """1 for each GPU that trained unlike the majority, or unlike itself."""
        self._attach_curves()
        return PerGpu(
            (gpu, result if isinstance(result, Fault) else self._judge(gpu, result))
            for gpu, result in self._results.items()
        )

    def _judge(self, gpu: Gpu, result: Training) -> Reading | Fault:
        comparison = self._comparisons[gpu]
        if comparison.kind == "agrees":
            return Reading(0)
        if comparison.kind in _BLAMED:
            return Reading(
                1, describe_failure(comparison, result["partings"], self._healthy(comparison))
            )
        alone = any(list(runs) == [gpu] for runs in _alike(self._results))
        signature, problem = describe_doubt(comparison, result["partings"], alone)
        return CannotJudge(f"{gpu}: {problem}", signature=signature, parts=[gpu.part])

    def _healthy(self, comparison: Comparison) -> str | None:
        healthy = (
            gpu.name
            for gpu, other in self._comparisons.items()
            if other.kind == "agrees" and other.run["digests"] == comparison.reference["digests"]
        )
        return next(healthy, None)

    def _attach_curves(self) -> None:
        """Only of GPUs that differ: a fleet's clean curves would all be the same."""
        rows = []
        for gpu, comparison in self._comparisons.items():
            if first := comparison.step:
                drift = divergence.drift(comparison.run, comparison.reference)
                healthy = self._healthy(comparison)
                losses = zip(comparison.run["losses"], comparison.reference["losses"], strict=True)
                rows += [
                    {
                        "device": gpu.name,
                        "reference": healthy or "another run",
                        "step": step,
                        "differs": int(step >= first),
                        "loss": own,
                        "reference_loss": theirs,
                        "drift": drift.get(step),
                    }
                    for step, (own, theirs) in enumerate(losses, 1)
                ]
        if rows:
            self._evidence.table(DRIFT_FILE, rows)

    @property
    def digests(self) -> dict[Gpu, tuple[str, str]]:
        """For the vote among servers, which can also settle a tie within one."""
        return {
            gpu: (
                f"{gpu.model}, {result['work']}, {gpu._access.found['software']['driver']}",
                vote_digest(self._comparisons[gpu].run["digests"]),
            )
            for gpu, result in self._results.without_faults().items()
            if self._comparisons[gpu].kind in ("agrees", "tied")
        }

    @property
    def loss_left(self) -> PerGpu[Reading | Unmeasured]:
        """A GPU that trained wrongly fails the vote, so the right run's loss is judged here."""
        left: PerGpu[Reading | Unmeasured] = PerGpu()
        for gpu, result in self._results.items():
            if isinstance(result, Fault):
                left[gpu] = result
            else:
                comparison = self._comparisons[gpu]
                left[gpu] = _loss_left(
                    comparison.reference if comparison.kind in _BLAMED else comparison.run
                )
        return left


def _loss_left(run: Run) -> Reading | Unmeasured:
    losses = [loss for loss in run["losses"] if loss is not None]
    if len(losses) < len(run["losses"]) or losses[0] <= 0:
        return Unmeasured("the loss was not a finite, positive number")
    first, last = losses[0], statistics.median(losses[-max(1, len(losses) // 10) :])
    return Reading(
        100 * last / first,
        f"the loss went only from {number(first)} to {number(last)} in "
        f"{counted(len(losses), 'step')}, so the replay proved little; raise training_steps",
    )
