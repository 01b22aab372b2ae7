"""Small stand-ins for tensors, computed where the tensors are."""

from __future__ import annotations

from collections.abc import Iterable

import torch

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
