"""Measures a step: its loss, its gradient norm, and exact digests, in one trip to the host."""

from __future__ import annotations

import math
import struct
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from pytest_burnin.training.digests import Piece, dense, digest_of, pieces_of, to_host, word_sum
from pytest_burnin.training.parts import Parts
from pytest_burnin.training.records import LoopError

_SQUARE_OVERFLOWS = 2.0**64  # in float32


class Mark(NamedTuple):
    """What one step left on one rank. The strings are compared; the floats are for people."""

    batch: str
    setting: str  # random state, learning rates, and a gradient left over from the step before
    computed: str  # the loss and, under DDP, the gradients before they were averaged
    gradients: str
    loss: float
    norm: float


class Sensor:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._batch: list[Piece] = []
        self._local: list[tuple[int, torch.Tensor]] = []
        self._left_over: Piece | None = None

    def attach(self) -> list[RemovableHandle]:
        """Hooks that see this rank's own gradients, before DDP averages them.

        A communication hook would too, but DDP takes only one, and it may be the user's.
        """
        trained = (p for p in self._parts.trained if p.requires_grad)
        smallest = min(trained, key=torch.numel, default=None)
        hooks = [] if smallest is None else [smallest.register_hook(partial(self._peek, smallest))]
        if self._parts.ranks.size == 1:
            return hooks
        return hooks + [
            parameter.register_hook(partial(self._see, index))
            for index, parameter in enumerate(self._parts.parameters)
            if parameter.requires_grad
        ]

    def _peek(self, parameter: torch.Tensor, _: torch.Tensor | None) -> None:
        """A checkpoint holds no gradients, so a replay lacks any that `zero_grad` missed."""
        if self._left_over is None:
            self._left_over = bytes(8) if parameter.grad is None else word_sum(parameter.grad)

    def _see(self, index: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._local.append((index, word_sum(gradient)))

    def begin(self, batch: Any) -> None:
        """Note what goes into the step, so that other input is never taken for a fault."""
        self._batch = list(pieces_of(batch))
        self._local, self._left_over = [], None

    def _setting(self) -> list[Piece]:
        # Read at the end of the step, to show draws that the loop made within it.
        chance = self._parts.randomness.state_dict()
        rates = [group.get("lr") for group in self._parts.optimizer.param_groups]
        pieces = list(pieces_of([hash(chance.pop("python")[1]), chance, rates]))
        return pieces if self._left_over is None else [*pieces, self._left_over]

    def read(self, loss: Any, norm: Any) -> tuple[Mark, float, float]:
        """This rank's mark; then the highest loss and norm of any rank, with NaN as infinity."""
        parts = self._parts
        gradients = [dense(p.grad) for p in parts.trained if p.grad is not None]
        if not gradients:
            raise LoopError("there are no gradients: call guard.check(loss) after backward()")
        clipped = norm is not None
        if norm is None:
            norm = torch.nn.utils.get_total_norm(gradients)
        own = torch.stack([self._number("loss", loss), self._number("grad_norm", norm)])
        if parts.gradients_are_scaled:
            own[1] /= parts.scale()
        worst = parts.ranks.highest(own.nan_to_num(math.inf, math.inf, math.inf))
        numbers, batch, setting, local, averaged = to_host(
            torch.cat([own, worst]).view(torch.int64).unbind(),
            self._batch,
            self._setting(),
            [digest for _, digest in sorted(self._local, key=lambda pair: pair[0])],
            [word_sum(gradient) for gradient in gradients],
        )
        own_loss, own_norm, worst_loss, worst_norm = struct.unpack("4d", numbers)
        if parts.scaler is not None and worst_norm == math.inf:
            worst_norm = self._wide_norm(gradients, clipped)
        computed, reduced = numbers[:8] + local, numbers[8:16] + averaged
        digests = (digest_of(batch), digest_of(setting), digest_of(computed), digest_of(reduced))
        return Mark(*digests, own_loss, own_norm), worst_loss, worst_norm

    def _wide_norm(self, gradients: list[torch.Tensor], clipped: bool) -> float:
        """Infinite only if an element is. GradScaler steps on finite ones, however large."""
        parts = self._parts
        norms = [torch.linalg.vector_norm(g.abs(), dtype=torch.float64) for g in gradients]
        norm = torch.stack([norm.to(parts.ranks.device) for norm in norms]).norm()
        if parts.gradients_are_scaled:
            norm /= parts.scale()
        if clipped:
            norm = norm.clamp(min=_SQUARE_OVERFLOWS)  # an infinite norm clips to zero
        return float(parts.ranks.highest(norm.nan_to_num(math.inf, math.inf).reshape(1)))

    def _number(self, name: str, value: Any) -> torch.Tensor:
        device = self._parts.ranks.device
        if isinstance(value, int | float):
            return torch.full((), value, dtype=torch.float64, device=device)
        if not isinstance(value, torch.Tensor) or value.numel() != 1:
            raise TypeError(f"{name} must be a single number, not {value!r:.80}")
        return value.detach().reshape(()).to(device, torch.float64)
