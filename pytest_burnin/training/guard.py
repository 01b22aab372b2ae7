"""The class that users hold."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from pytest_burnin.training.audit import audit_skips
from pytest_burnin.training.detector import Detector
from pytest_burnin.training.evidence import Casebook
from pytest_burnin.training.loop import Loop
from pytest_burnin.training.parts import Parts
from pytest_burnin.training.records import AuditedBatch, Incident, LoopError, SkippedBatch
from pytest_burnin.training.recovery import Recovery
from pytest_burnin.training.ring import DiskRing, Ring
from pytest_burnin.training.run import Run, batches_of
from pytest_burnin.training.settings import Settings, require_count
from pytest_burnin.training.stream import open_stream


class SpikeGuard:
    """Catches a spike before the optimizer step, replays it to find the cause, and recovers.

        guard = SpikeGuard(model, optimizer, loader, folder="checkpoints")
        for batch in guard.batches(steps=10_000):
            loss = compute_loss(model, batch)
            loss.backward()
            if guard.check(loss):
                optimizer.step()
            optimizer.zero_grad()

    If `folder` holds checkpoints, the newest is loaded at once. Under DistributedDataParallel,
    every rank makes the same calls. docs/spikeguard.md describes each setting.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        data: Any,
        *,
        scheduler: Any = None,
        scaler: torch.amp.GradScaler | None = None,
        extra: Mapping[str, Any] | None = None,
        accumulate: int | None = None,
        folder: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 50,
        keep: int | None = None,
        rewind: int = 100,
        skip: Sequence[int] = (200, 500),
        max_recoveries: int = 20,
        tolerance: float = 4.0,
        on_hardware: Literal["continue", "raise"] = "continue",
        on_incident: Callable[[Incident], object] | None = None,
    ) -> None:
        self._settings = settings = Settings(
            accumulate=accumulate,
            checkpoint_every=checkpoint_every,
            keep=keep,
            rewind=rewind,
            skip=skip,
            max_recoveries=max_recoveries,
            tolerance=tolerance,
            on_hardware=on_hardware,
            on_incident=on_incident,
        )
        stream = open_stream(data)
        parts = Parts(model, optimizer, scheduler, scaler, {} if extra is None else extra)
        ranks, size = parts.ranks, settings.ring_size
        own = None if folder is None else Path(folder).absolute() / f"rank-{ranks.rank}"
        ring = Ring(size, ranks) if own is None else DiskRing(size, ranks, own)
        self._run = Run(parts, stream, Detector(tolerance), ring)
        self._casebook = Casebook(own, ranks)
        self._recovery = Recovery(self._run, settings, self._casebook)
        self._loop = Loop(self._run, self._recovery, settings)
        self._turns: Callable[[], Generator[Any, None, None] | None] = lambda: None

    def batches(self, *, steps: int | None = None, epochs: int | None = None) -> Iterator[Any]:
        """Batches until the whole run has `steps` steps or `epochs` epochs, whichever is first.

        Replays and skips happen in here, so a step may come round more than once.
        """
        if steps is None and epochs is None:
            raise ValueError("say when to stop: batches(steps=...) or batches(epochs=...)")
        for name, value in (("steps", steps), ("epochs", epochs)):
            if value is not None:
                require_count(name, value, 0)
        if earlier := self._turns():
            earlier.close()
        turns = self._loop.turns(steps, epochs)
        self._turns = weakref.ref(turns)  # weak, so that a `break` closes it
        return turns

    def check(
        self, loss: torch.Tensor | float, *, grad_norm: torch.Tensor | float | None = None
    ) -> bool:
        """Whether to take this step. Call it after `backward`, with the unscaled loss.

        If the gradients are already clipped, pass what `clip_grad_norm_` returned.
        """
        return self._loop.check(loss, grad_norm)

    def audit(self, loss_of_batch: Callable[[Any], torch.Tensor | float]) -> list[AuditedBatch]:
        """Whether each skipped batch still spikes from the present state. Trains on none."""
        if self._loop.turn is not None and not self._loop.turn.checked:
            raise LoopError("call guard.audit() after the step, or outside the loop")
        return audit_skips(self._run, loss_of_batch, accumulating=bool(self._settings.accumulate))

    def reset_baseline(self) -> None:
        """Learn the usual loss and gradient norm afresh, as when the data mix changes."""
        self._loop.reset_baseline()

    @property
    def step(self) -> int:
        """The steps taken so far, which is also the number of the one under way."""
        return self._run.step

    @property
    def replaying(self) -> bool:
        """Whether a spike is being looked into, so that these steps have run before."""
        return self._recovery.under_way

    @property
    def incidents(self) -> tuple[Incident, ...]:
        return tuple(self._casebook.incidents)

    @property
    def skipped(self) -> tuple[SkippedBatch, ...]:
        return tuple(batch for skip in self._run.skips for batch in batches_of(skip))
