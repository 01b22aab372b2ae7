"""Generated text that the decoder can learn."""

from __future__ import annotations

import torch

from pytest_burnin.checks.training.workload.decoder import Size
from pytest_burnin.workloads.device import derive_seed


class TrainingData:
    """`data[n]` is batch n, as tokens and targets. It depends only on the seed, rank and n.

    Some tokens are common, which is learnt in a few steps. Every other token follows from the one
    before it, and the second half repeats the first, which takes attention. The rest is chance,
    so the gradients never die away.
    """

    def __init__(self, size: Size, device: torch.device, seed: int, rank: int = 0) -> None:
        self._size, self._device, self._seed, self._rank = size, device, seed, rank
        self._follower = torch.randperm(size.vocabulary, generator=self._generator("followers"))

    def _generator(self, *parts: object) -> torch.Generator:
        return torch.Generator().manual_seed(derive_seed(self._seed, "lessons", *parts))

    def __getitem__(self, number: int) -> tuple[torch.Tensor, torch.Tensor]:
        size, generator = self._size, self._generator(self._rank, number)
        chance = torch.rand(size.batch, size.context // 4, generator=generator)
        for _ in range(3):  # products round alike on every host, and powers need not
            chance = chance * chance
        drawn = (chance * size.vocabulary).long()
        half = torch.stack((drawn, self._follower.take(drawn)), -1).flatten(1)
        tokens = torch.cat((half, half), 1)
        return tokens.to(self._device), tokens.roll(-1, 1).to(self._device)
