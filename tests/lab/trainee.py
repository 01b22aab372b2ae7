"""A tiny model with every kind of training state, and faults in the operations beneath it."""

import contextlib
import random

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_burnin.training import SpikeGuard

SHORT = {"checkpoint_every": 5, "rewind": 10, "skip": (4, 8)}
FORWARD, BACKWARD = torch.ops.aten.addmm.default, torch.ops.aten.mm.default


def batches(count=100, loud=(), seed=0, by=100.0):
    """Rows of four inputs and a label. The labels of `loud` batches are far off."""
    rows = torch.randn(count, 16, 5, generator=torch.Generator().manual_seed(seed))
    rows[..., 4] = rows[..., 0] + rows[..., 4] / 4
    rows[list(loud), :, 4] += by
    return list(rows)


def without(data, skipped):
    return [batch for number, batch in enumerate(data) if number not in skipped]


def huge(product):
    product *= 1e4


def not_a_number(product):
    product[0, 0] = float("nan")


def slight(product):
    product *= 1 + 2**-16


class Damage(TorchDispatchMode):
    def __init__(self, operation, damage):
        super().__init__()
        self.operation, self.damage = operation, damage

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is self.operation:
            self.damage(result)
        return result


class Trainee:
    """`faults` maps (step, visit) to (operation, damage); a step's first visit is 0."""

    def __init__(self, device="cpu", faults=None, wrap=lambda model: model):
        torch.set_num_threads(1)
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        layers = nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1)
        self.model = wrap(nn.Sequential(*layers).to(device))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: np.cos(step / 200)
        )
        self.device, self.faults, self.visited = device, faults or {}, []

    def guard(self, data, **settings):
        settings = SHORT | settings
        return SpikeGuard(self.model, self.optimizer, data, scheduler=self.scheduler, **settings)

    def loss(self, batch):
        batch = batch.to(self.device)
        inputs = batch[:, :4] + (random.random() + np.random.rand()) / 100
        return nn.functional.mse_loss(self.model(inputs).float(), batch[:, 4:])

    def hardware(self, step):
        fault = self.faults.get((step, self.visited.count(step)))
        self.visited.append(step)
        return Damage(*fault) if fault else contextlib.nullcontext()

    def backward(self, batch, step=None):
        with self.hardware(step):
            loss = self.loss(batch)
            loss.backward()
        return loss

    def update(self):
        self.optimizer.step()
        self.scheduler.step()

    def train(self, guard, **until):
        for batch in guard.batches(**until):
            if guard.check(self.backward(batch, guard.step)):
                self.update()
            self.optimizer.zero_grad()
        return guard

    def train_bare(self, data):
        for batch in data:
            self.backward(batch)
            self.update()
            self.optimizer.zero_grad()
        return self.bits()

    def bits(self):
        moments = [t for state in self.optimizer.state.values() for t in state.values()]
        tensors = [*self.model.state_dict().values(), *moments]
        return b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors)
