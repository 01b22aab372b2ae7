"""The workload behind `test_training.py`."""

from __future__ import annotations

import itertools
import math
import os
from collections import defaultdict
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
from pytest_burnin.checks.training.workload.trainer import Trainer
from pytest_burnin.results.faults import CannotJudge
from pytest_burnin.workloads import bits
from pytest_burnin.workloads.device import derive_seed, software
from pytest_burnin.workloads.reporter import Reporter

Digests = tuple[int, ...]


def _first_unlike(one: Digests, other: Digests) -> int:
    return next(place for place, (a, b) in enumerate(zip(one, other, strict=True)) if a != b)


class Lockstep:
    """Like devices compare digests after every step, while that step's tensors still exist.

    A one-off fault never comes back in a replay, so it can be measured only then.
    The barrier does not wait for a device that has died, or that is known to have hung.
    """

    def __init__(self, folder: Path, rank: int, report: Reporter) -> None:
        """`folder` is shared by the devices that should get the same bits, and by no others."""
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._rank, self._report = folder, rank, report
        self._file = os.open(folder / f"{rank}.digests", os.O_WRONLY | os.O_CREAT)
        report.wait_for_others()
        self._alive = sorted(int(file.stem) for file in folder.glob("*.digests"))
        self._in_step = list(self._alive)
        self._not_finite: set[int] = set()
        self.partings: list[Parting] = []

    @property
    def has_a_majority(self) -> bool:
        return len(self._in_step) > max(1, len(self._alive) / 2)

    @property
    def is_outvoted(self) -> bool:
        """By a majority whose loss is finite: NaNs that agree prove no device wrong."""
        is_sound = self.has_a_majority and self._not_finite.isdisjoint(self._in_step)
        return is_sound and self._rank not in self._in_step

    def compare(self, step: int, loss: float, digests: Digests, trainer: Trainer) -> None:
        camps: dict[Digests, list[int]] = defaultdict(list)
        for rank, theirs in self._exchange(step, loss, digests).items():
            if rank in self._in_step:
                camps[theirs].append(rank)
        by_size = sorted(camps, key=lambda each: -len(camps[each]))
        voters = sum(map(len, camps.values()))
        if by_size and 2 * len(camps[by_size[0]]) > voters:
            self._in_step, references = camps[by_size[0]], dict.fromkeys(by_size[1:], by_size[0])
        else:  # which of two camps is right is settled later, so each measures against the other
            pair = by_size if len(by_size) == 2 else []
            self._in_step, references = [], dict(zip(pair, reversed(pair), strict=True))
        if not references:
            return
        names = list(trainer.tensors)
        own = digests if self._rank in camps.get(digests, ()) else None
        if own and own in references.values() and camps[own][0] == self._rank:
            firsts = {names[_first_unlike(own, other)] for other in references if other != own}
            self._leave(
                step, {name: trainer.tensors[name] for name in {*firsts, *trainer.gradients}}
            )
        self._report.wait_for_others()
        if own in references:
            reference = references[own]
            parting = Parting(step=step, tensor=names[_first_unlike(own, reference)], measured=None)
            self._measure(parting, camps[reference][0], reference, trainer)
            self.partings.append(parting)
            print(f"it diverged from the other devices: {parting}")

    def _exchange(self, step: int, loss: float, digests: Digests) -> dict[int, Digests]:
        """Steps alternate between two places, since a fast device may be one step ahead."""
        record = np.array([step, math.isfinite(loss), *digests], np.int64).tobytes()
        offset = step % 2 * len(record)
        os.pwrite(self._file, record, offset)
        self._report.wait_for_others()
        posted = {}
        for rank in self._alive:
            records = (self._folder / f"{rank}.digests").read_bytes()
            theirs = np.frombuffer(records[offset : offset + len(record)], np.int64).tolist()
            if theirs[:1] == [step]:
                posted[rank] = tuple(theirs[2:])
                if not theirs[1]:
                    self._not_finite.add(rank)
        self._alive = list(posted)
        return posted

    def _leave(self, step: int, tensors: dict[str, torch.Tensor]) -> None:
        file = self._folder / f"{self._rank}.pt"
        on_the_host = {name: tensor.cpu() for name, tensor in tensors.items()}
        try:
            torch.save((step, on_the_host), file)
        except (OSError, RuntimeError) as error:  # a full disk costs the figures, not the verdict
            file.unlink(missing_ok=True)
            print(f"its tensors of step {step} could not be left for comparison: {error}")

    def _measure(self, parting: Parting, rank: int, reference: Digests, trainer: Trainer) -> None:
        """On the host, since this device's arithmetic is in doubt."""
        try:
            step, theirs = torch.load(self._folder / f"{rank}.pt", mmap=True, weights_only=True)
        except (OSError, RuntimeError):  # it died, or the disk is full
            return
        if step != parting["step"]:
            return
        name = parting["tensor"]
        differs = bits.bits_of(trainer.tensors[name].contiguous()) != bits.bits_of(
            theirs[name].contiguous()
        )
        error = norm = 0.0
        for gradient in trainer.gradients:
            expected = theirs[gradient].double()
            error += float((trainer.tensors[gradient].cpu() - expected).square().sum())
            norm += float(expected.square().sum())
        relative = math.sqrt(error / norm) if norm else math.nan
        parting["measured"] = {
            "against": step_digest(reference),
            "wrong": int(differs.sum()),
            "elements": differs.size,
            "gradient_error": relative if math.isfinite(relative) else None,
        }


def train(
    device: str, seed: int, rank: int, scratch: str, report: Reporter, steps: int, repeat: bool
) -> Training:
    """Train beside the other devices, then again alone: to `repeat`, or if there was no vote."""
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
        self._has_reported = False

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
                self._report_if_outvoted(step, lockstep)
        self._report.phase(None)
        self.runs.append(run)
        self._digests.append(np.stack(every_digest))
        self._names = list(trainer.tensors)

    def _report_if_outvoted(self, step: int, lockstep: Lockstep) -> None:
        """Now, as the run may be cut short, but a step late, for a NaN to reach the loss."""
        if self._has_reported or step < STEPS_THAT_PROVE_DETERMINISM or not lockstep.is_outvoted:
            return
        if (parting := lockstep.partings[0])["step"] < step:
            self._has_reported = True
            self._report.fault("training.vote", describe_parting(parting))

    def partings(self) -> list[Parting]:
        """Where its own runs first differ from each other."""
        found = []
        for one, other in itertools.combinations(range(len(self.runs)), 2):
            if step := first_difference(self.runs[one], self.runs[other]):
                place = _first_unlike(*(tuple(self._digests[n][step - 1]) for n in (one, other)))
                found.append(Parting(step=step, tensor=self._names[place], measured=None))
        return found
