"""Tries the skipped batches on the model as it is now, and leaves no trace of having done so."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from pytest_burnin.training.copies import freeze, thaw
from pytest_burnin.training.digests import dense
from pytest_burnin.training.records import AuditedBatch, LoopError, SkippedBatch
from pytest_burnin.training.run import Run, batches_of


def _measure(run: Run, loss: torch.Tensor | float) -> tuple[float, float | None]:
    if not isinstance(loss, torch.Tensor) or not loss.requires_grad:
        return float(loss), None
    trained = [p for p in run.parts.trained if p.requires_grad]
    gradients = torch.autograd.grad(loss, trained, allow_unused=True)
    norm = torch.nn.utils.get_total_norm([dense(g) for g in gradients if g is not None])
    return float(loss.detach()), float(norm)


def audit_skips(
    run: Run, loss_of_batch: Callable[[Any], torch.Tensor | float], *, accumulating: bool
) -> list[AuditedBatch]:
    if not run.skips:
        return []
    parts, ddp = run.parts, run.parts.ranks.ddp
    # An average over batches, or a clipped gradient, is shorter than one batch's own.
    comparable = parts.ranks.size == 1 and not accumulating and not run.detector.norms_look_clipped
    place, before = run.stream.save(), freeze(parts.forward_state())

    def judge(skipped: SkippedBatch) -> AuditedBatch:
        drawn = run.stream.draw(None)
        if drawn is None:
            raise LoopError(f"the data no longer holds batch {skipped.number}")
        if ddp is not None:
            # Ranks whose data ended apart skipped unequal numbers, so no broadcast of buffers.
            ddp.require_forward_param_sync = False
        try:
            with parts.randomness.preserved(), nullcontext() if ddp is None else ddp.no_sync():
                loss, norm = _measure(run, loss_of_batch(drawn.batch))
        finally:
            parts.load_forward_state(before)
        judged = norm if comparable or not math.isfinite(norm or 0) else None
        spikes = True if run.detector.spike(loss, judged) else None
        spikes = spikes or (False if run.detector.has_a_baseline else None)
        return AuditedBatch(batch=skipped, loss=loss, grad_norm=norm, spikes=spikes)

    audited = []
    with parts.randomness.preserved():
        try:
            for skip in run.skips:
                run.stream.load(skip["stream"])
                parts.randomness.load_state_dict(thaw(skip["random"]))
                audited += [judge(skipped) for skipped in batches_of(skip)]
        finally:
            run.stream.load(place)
    return audited
