"""Like devices compare digests after every step, while that step's tensors still exist.

A one-off fault never comes back in a replay, so it can be measured only then.
The barrier does not wait for a device that has died, or that is known to have hung.
"""

from __future__ import annotations

import math
import os
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from pytest_burnin.checks.training.divergence import Parting, step_digest
from pytest_burnin.checks.training.workload.trainer import Trainer
from pytest_burnin.workloads import bits
from pytest_burnin.workloads.reporter import Reporter

Digests = tuple[int, ...]


def first_unlike(one: Digests, other: Digests) -> int:
    return next(place for place, (a, b) in enumerate(zip(one, other, strict=True)) if a != b)


class Lockstep:
    def __init__(self, folder: Path, rank: int, report: Reporter) -> None:
        """`folder` is shared by the devices that should get the same bits, and by no others."""
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._rank, self._report = folder, rank, report
        self._board = os.open(folder / f"{rank}.digests", os.O_WRONLY | os.O_CREAT)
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
        """By a majority whose loss is finite: NaNs that agree convict nobody."""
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
            firsts = {names[first_unlike(own, other)] for other in references if other != own}
            self._leave(
                step, {name: trainer.tensors[name] for name in {*firsts, *trainer.gradients}}
            )
        self._report.wait_for_others()
        if own in references:
            reference = references[own]
            parting = Parting(step=step, tensor=names[first_unlike(own, reference)], measured=None)
            self._measure(parting, camps[reference][0], reference, trainer)
            self.partings.append(parting)
            print(f"it parted from the others: {parting}")

    def _exchange(self, step: int, loss: float, digests: Digests) -> dict[int, Digests]:
        """Steps alternate between two places, since a fast device may be one step ahead."""
        record = np.array([step, math.isfinite(loss), *digests], np.int64).tobytes()
        offset = step % 2 * len(record)
        os.pwrite(self._board, record, offset)
        self._report.wait_for_others()
        posted = {}
        for rank in self._alive:
            board = (self._folder / f"{rank}.digests").read_bytes()
            theirs = np.frombuffer(board[offset : offset + len(record)], np.int64).tolist()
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
