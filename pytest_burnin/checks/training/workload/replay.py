"""The workload behind `test_training.py`."""

from __future__ import annotations

import itertools
import math
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.backends.cpu import get_cpu_capability

from pytest_burnin.checks.training.divergence import (
    NOT_DETERMINISTIC,
    STEPS_THAT_PROVE_DETERMINISM,
    Parting,
    Run,
    Training,
    describe_parting,
    first_difference,
    needs_another,
    sketched_steps,
    step_digest,
)
from pytest_burnin.checks.training.workload.decoder import make_deterministic, size_for
from pytest_burnin.checks.training.workload.lockstep import Lockstep, first_unlike
from pytest_burnin.checks.training.workload.trainer import Trainer
from pytest_burnin.results.faults import CannotJudge
from pytest_burnin.workloads.device import derive_seed, software
from pytest_burnin.workloads.reporter import Reporter


def train(
    device: str, seed: int, rank: int, scratch: str, report: Reporter, steps: int, repeat: bool
) -> Training:
    """Train beside the other devices. Then train again alone, to `repeat` or for want of a vote."""
    on = torch.device(device)
    make_deterministic()
    part = torch.cuda.get_device_name(on) if on.type == "cuda" else get_cpu_capability()
    work = f"{part}, {software(on)}, {tuple(size_for(on))} x {steps}"
    # All the devices of one load leave the barrier with the same time, which names their folder.
    folder = Path(scratch, f"training-{derive_seed(work, report.wait_for_others())}")
    lockstep, runs = Lockstep(folder, rank, report), _Runs(on, seed, steps, report)
    try:
        runs.add(lockstep)
        while (repeat or not lockstep.has_a_majority) and needs_another(runs.runs):
            runs.add(None)
    except RuntimeError as error:
        if "determinis" not in str(error):
            raise
        refusal = str(error).strip().partition("\n")[0]
        raise CannotJudge(
            f"this torch cannot train deterministically, so nothing was compared: {refusal}",
            signature=NOT_DETERMINISTIC,
        ) from error
    return Training(work=work, runs=runs.runs, partings=[*lockstep.partings, *runs.partings()])


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


class _Runs:
    def __init__(self, device: torch.device, seed: int, steps: int, report: Reporter) -> None:
        self._device, self._seed, self._steps, self._report = device, seed, steps, report
        self.runs: list[Run] = []
        # Every tensor's digest in every step stays here. Only one for each step travels.
        self._digests: list[NDArray[np.int64]] = []
        self._names: list[str] = []
        self._has_owned_up = False

    def add(self, lockstep: Lockstep | None) -> None:
        trainer = Trainer(size_for(self._device), self._device, self._seed)
        run, every_digest = Run(digests=[], losses=[], sketches=[]), []
        sketched, name = set(sketched_steps(self._steps)), f"run {len(self.runs) + 1}"
        self._report.phase(name)
        for step in range(1, self._steps + 1):
            loss, digests = trainer.step()
            every_digest.append(np.array(digests, np.int64))
            run["digests"].append(step_digest(digests))
            run["losses"].append(_finite(loss))
            if step in sketched:
                sketch = trainer.sketch()
                run["sketches"].append(sketch if math.isfinite(sum(sketch)) else None)
            self._report.progress(f"training, {name}, step {step:,} of {self._steps:,}")
            if lockstep:
                lockstep.compare(step, loss, tuple(digests), trainer)
                self._own_up(step, lockstep)
        self._report.phase(None)
        self.runs.append(run)
        self._digests.append(np.stack(every_digest))
        self._names = list(trainer.tensors)

    def _own_up(self, step: int, lockstep: Lockstep) -> None:
        """Now, since the run may be cut short. A step late, for a NaN to reach the others' loss."""
        if self._has_owned_up or step < STEPS_THAT_PROVE_DETERMINISM or not lockstep.is_outvoted:
            return
        if (parting := lockstep.partings[0])["step"] < step:
            self._has_owned_up = True
            self._report.fault("training.vote", describe_parting(parting))

    def partings(self) -> list[Parting]:
        """Where its own runs first differ from each other."""
        found = []
        for one, other in itertools.combinations(range(len(self.runs)), 2):
            if step := first_difference(self.runs[one], self.runs[other]):
                place = first_unlike(*(tuple(self._digests[n][step - 1]) for n in (one, other)))
                found.append(Parting(step=step, tensor=self._names[place], measured=None))
        return found
