"""The data of a collective, made so that every rank can tell the right answer by itself."""

from __future__ import annotations

from typing import Protocol

import torch
import torch.distributed as dist

from pytest_burnin.results.clock import timestamp
from pytest_burnin.results.numbers import counted
from pytest_burnin.workloads import bits
from pytest_burnin.workloads.device import derive_seed

_COLUMNS = 2**14
_ROWS_CHECKED_AT_ONCE = 2**12


class Exchange(Protocol):
    values: torch.Tensor
    bus_share: float  # bus bandwidth over algorithm bandwidth, as nccl-tests defines them

    def refill(self, rank: int, iteration: int) -> None: ...

    def run(self) -> None: ...

    def damage(self) -> str | None: ...


class Sums:
    """Integers that differ by rank, position and iteration, and whose sum in fp32 is exact.

    An element is its row's term plus its column's, so the answer needs no second buffer.
    """

    def __init__(self, device: torch.device, byte_count: int, ranks: int, seed: int) -> None:
        self.values = torch.empty(byte_count // 4 // _COLUMNS, _COLUMNS, device=device)
        self.bus_share = 2 * (ranks - 1) / ranks
        self._ranks, self._seed = ranks, seed
        self._total_terms: list[torch.Tensor] = []

    def refill(self, rank: int, iteration: int) -> None:
        generator = torch.Generator().manual_seed(derive_seed(self._seed, "sums", iteration))
        ranks, on = self._ranks, self.values.device
        # One sign for each iteration, so that sums reach 2**23 and use every mantissa bit.
        sign = -1 if iteration % 2 else 1
        own, self._total_terms = [], []
        for count, shape in ((len(self.values), (-1, 1)), (_COLUMNS, (1, -1))):
            # Each rank has a window on one series, so the total costs the same for any number.
            series = sign * torch.randint(1, 2**23 // ranks, (count + ranks,), generator=generator)
            running = series.cumsum(0)
            own.append(series[rank + 1 : rank + 1 + count].view(shape).float().to(on))
            self._total_terms.append((running[ranks:] - running[:count]).view(shape).float().to(on))
        torch.add(own[0], own[1], out=self.values)

    def run(self) -> None:
        dist.all_reduce(self.values)

    def damage(self) -> str | None:
        rows, columns = self._total_terms
        for start in range(0, len(self.values), _ROWS_CHECKED_AT_ONCE):
            block = slice(start, start + _ROWS_CHECKED_AT_ONCE)
            if found := _describe(rows[block] + columns, self.values[block], start * _COLUMNS):
                return found
        return None


class Parcels:
    """An all-to-all: random words, marked with their sender and their receiver."""

    def __init__(self, device: torch.device, byte_count: int, ranks: int, seed: int) -> None:
        words = max(1, byte_count // 8 // ranks)
        self.values = torch.empty(ranks, words, dtype=torch.int64, device=device)
        self.bus_share = (ranks - 1) / ranks
        self._outgoing = torch.empty_like(self.values)
        self._generator = torch.Generator(device)
        self._seed, self._rank = seed, 0

    def refill(self, rank: int, iteration: int) -> None:
        ranks, words = self.values.shape
        seed, on = derive_seed(self._seed, "parcels", iteration), self.values.device
        marks = torch.Generator().manual_seed(seed)
        self._senders, self._receivers = _random((2, ranks, 1), marks).to(on)
        self._words, self._rank = _random((1, words), self._generator.manual_seed(seed)), rank
        torch.bitwise_xor(self._words, self._senders[rank] ^ self._receivers, out=self._outgoing)

    def run(self) -> None:
        dist.all_to_all_single(self.values, self._outgoing)

    def damage(self) -> str | None:
        marks = self._senders ^ self._receivers[self._rank]
        expected = torch.bitwise_xor(self._words, marks, out=self._outgoing)
        if bits.same_bits(expected, self.values):
            return None
        sender = int((expected != self.values).any(1).int().argmax())
        found = _describe(expected[sender : sender + 1], self.values[sender : sender + 1], 0)
        return f"in the data from rank {sender}, {found or 'a word differed, but not for long'}"


def _random(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    return torch.randint(-(2**63), 2**63 - 1, shape, generator=generator, device=generator.device)


def _describe(expected: torch.Tensor, actual: torch.Tensor, offset: int) -> str | None:
    if bits.same_bits(expected, actual):
        return None
    found = bits.difference(bits.bits_of(expected), bits.bits_of(actual))
    if not found.samples:
        return f"a sum differed at {timestamp()}, but not when it was looked at again"
    first = found.samples[0]
    return (
        f"at least {counted(found.elements, 'element')} wrong at {timestamp()}; first at element "
        f"{offset + first['row'] * expected.shape[1] + first['column']}: "
        f"expected {first['expected']}, got {first['actual']}"
    )
