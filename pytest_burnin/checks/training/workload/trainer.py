"""Trains the decoder a step at a time, and digests all that each step computed."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from pytest_burnin.checks.training.workload.decoder import Decoder, Size, TrainingData, loss_of
from pytest_burnin.workloads.device import derive_seed

_KEYS = 2**20  # the most rows, or words in a row, that a tensor may have
_SKETCH_LENGTH = 32


class Digester:
    def __init__(self, device: torch.device, seed: int) -> None:
        generator = torch.Generator().manual_seed(derive_seed(seed, "digests"))
        keys = torch.empty(2, _KEYS, dtype=torch.int64).random_(-(2**63), None, generator=generator)
        self._of_rows, self._of_columns = (keys | 1).to(device).unbind()

    def digest(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum, modulo 2**64, of each 32-bit word times an odd key for its row and its column.

        Odd keys lose no bit, so one changed word always shows. Two changes cancel about once in
        2**31 at worst. With 64-bit words, two flipped top bits would always cancel.
        """
        words = tensor.detach().reshape(-1, tensor.shape[-1]).view(torch.int32)
        rows = (words * self._of_columns[: words.shape[1]]).sum(1)
        return (rows * self._of_rows[: len(rows)]).sum()

    def sketch(self, tensors: Iterable[torch.Tensor]) -> torch.Tensor:
        """Sums with random signs: two sketches lie about as far apart as their tensors do."""
        sums = []
        for tensor in tensors:
            rows = tensor.detach().view(-1, _SKETCH_LENGTH)
            signs = self._of_rows[: len(rows)].sign().unsqueeze(1)
            sums.append((rows * signs).sum(0, dtype=torch.float64))
        return torch.stack(sums).sum(0)


_MOMENTUM, _MEMORY, _EPSILON = 0.9, 0.95, 1e-8


class Step(NamedTuple):
    loss: float
    digests: list[int]  # one for each of the trainer's `tensors`


class Trainer:
    def __init__(self, size: Size, device: torch.device, seed: int) -> None:
        self._model = model = Decoder(size, device, seed)
        self._data = TrainingData(size, device, seed)
        self._digester = Digester(device, seed)
        self._weights = dict(model.named_parameters())
        self._moments = [(torch.zeros_like(w), torch.zeros_like(w)) for w in model.parameters()]
        squares = [weight.detach().square().sum() for weight in model.parameters()]
        self._norm = torch.stack(squares).sum().sqrt()
        self._steps = 0
        # The last step's, by name. A cause comes before its effects.
        self.tensors: dict[str, torch.Tensor] = {}
        self.gradients: list[str] = []  # the names of the tensors that are gradients
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear):  # a later sum could round a low bit away
                # The hook must not hold the trainer, or a finished run would keep its memory.
                module.register_forward_hook(functools.partial(_keep_outputs, self.tensors, name))

    def step(self) -> Step:
        self.tensors.clear()
        self._model.zero_grad()
        tokens, targets = self._data[self._steps]
        self._steps += 1
        loss = loss_of(self._model(tokens), targets)
        loss.backward()  # type: ignore[no-untyped-call]
        gradients = {
            f"the gradient of {name}": weight.grad
            for name, weight in reversed(self._weights.items())
            if weight.grad is not None
        }
        self._update()
        self.gradients = list(gradients)
        self.tensors |= gradients
        self.tensors |= {f"the updated {name}": w.detach() for name, w in self._weights.items()}
        digests = torch.stack([self._digester.digest(each) for each in self.tensors.values()])
        return Step(loss.item(), digests.tolist())

    def _update(self) -> None:
        """Adam. `torch.optim` would import the compiler, which takes seconds in every process."""
        rate = self._model.size.learning_rate * (1 - _MEMORY**self._steps) ** 0.5
        rate /= 1 - _MOMENTUM**self._steps
        for weight, (mean, square) in zip(self._weights.values(), self._moments, strict=True):
            assert weight.grad is not None
            mean.lerp_(weight.grad, 1 - _MOMENTUM)
            square.mul_(_MEMORY).addcmul_(weight.grad, weight.grad, value=1 - _MEMORY)
            weight.detach().addcdiv_(mean, square.sqrt().add_(_EPSILON), value=-rate)

    def sketch(self) -> list[float]:
        """The weights as a few numbers, in units of their norm before the first step."""
        return (self._digester.sketch(self._weights.values()) / self._norm).tolist()


def _keep_outputs(
    tensors: dict[str, torch.Tensor],
    name: str,
    _: nn.Module,
    inputs: tuple[torch.Tensor, ...],
    output: torch.Tensor,
) -> None:
    def keep_backward(gradient: torch.Tensor) -> None:
        tensors[f"the backward output of {name}"] = gradient

    tensors[f"the forward output of {name}"] = output.detach()
    inputs[0].register_hook(keep_backward)  # type: ignore[no-untyped-call]
