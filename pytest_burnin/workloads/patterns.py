"""Memory patterns in plain torch: the fallback for the fused kernels, and their reference."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum
from typing import Protocol

import torch

WORDS_LOGGED = 64
# SplitMix64's constants, as signed 64-bit integers.
GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64
MIX_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64


class Kind(IntEnum):
    CONSTANT = 0  # the key
    ADDRESS = 1  # the word's own byte offset
    WALKING = 2  # one set bit, which moves along with the word and with the key
    RANDOM = 3  # a hash of the word's place and the key


@dataclass(frozen=True)
class Pattern:
    """The value of every 64-bit word, as a function of its place."""

    kind: Kind
    key: int = 0
    flip: int = 0

    def __invert__(self) -> Pattern:
        return replace(self, flip=~self.flip)


class Action(Enum):
    WRITE = "write"
    CHECK = "check"
    CHECK_AND_INVERT = "check and invert"


@dataclass
class Damage:
    """Words that read wrong: how many, which bits, and (index, expected, actual) of the first."""

    words: int = 0
    bits: int = 0
    samples: list[tuple[int, int, int]] = field(default_factory=list)


class Sweeper(Protocol):
    name: str

    def sweep(
        self, words: torch.Tensor, first: int, pattern: Pattern, action: Action, descending: bool
    ) -> None:
        """Apply `action` to `words`, whose first word is word `first` of the tested region."""

    def take_damage(self) -> Damage:
        """Wait for the sweeps so far, and hand over what they found."""


class TorchSweeper:
    name = "torch"

    def __init__(self, device: torch.device) -> None:
        # Small enough to stay in a processor's cache; large enough to hide a GPU's launch cost.
        self._step = 2**22 if device.type == "cuda" else 2**17
        self._places = torch.arange(self._step, dtype=torch.int64, device=device)
        self._expected = torch.empty_like(self._places)
        self._spare = torch.empty_like(self._places)
        self._damage = Damage()

    def sweep(
        self, words: torch.Tensor, first: int, pattern: Pattern, action: Action, descending: bool
    ) -> None:
        starts = range(0, len(words), self._step)
        for start in reversed(starts) if descending else starts:
            piece = words[start : start + self._step]
            expected = self._values(pattern, first + start, len(piece))
            if action is Action.WRITE:
                piece.copy_(expected)
                continue
            # Each word is read once, so that an error that does not repeat is still described.
            flipped = torch.bitwise_xor(piece, expected, out=self._spare[: len(piece)])
            if torch.count_nonzero(flipped):
                self._log(flipped, expected, first + start)
            if action is Action.CHECK_AND_INVERT:
                torch.bitwise_not(expected, out=piece)

    def take_damage(self) -> Damage:
        damage, self._damage = self._damage, Damage()
        return damage

    def _values(self, pattern: Pattern, first: int, count: int) -> torch.Tensor:
        values, spare = self._expected[:count], self._spare[:count]
        if pattern.kind is Kind.CONSTANT:
            return values.fill_(pattern.key ^ pattern.flip)
        torch.add(self._places[:count], first, out=values)
        if pattern.kind is Kind.ADDRESS:
            values <<= 3
        elif pattern.kind is Kind.WALKING:
            values.add_(pattern.key).bitwise_and_(63)
            torch.bitwise_left_shift(spare.fill_(1), values, out=values)
        else:
            values.bitwise_xor_(pattern.key).mul_(GOLDEN_GAMMA)
            values ^= torch.bitwise_right_shift(values, 32, out=spare).bitwise_and_(0xFFFFFFFF)
            values.mul_(MIX_MULTIPLIER)
            values ^= torch.bitwise_right_shift(values, 32, out=spare).bitwise_and_(0xFFFFFFFF)
        return values.bitwise_xor_(pattern.flip) if pattern.flip else values

    def _log(self, flipped: torch.Tensor, expected: torch.Tensor, first: int) -> None:
        damage = self._damage
        wrong = flipped.nonzero().flatten()
        damage.words += len(wrong)
        masks = flipped[wrong]
        for bit in range(64):
            damage.bits |= int(((masks >> bit) & 1).any()) << bit
        for index in wrong[: WORDS_LOGGED - len(damage.samples)].tolist():
            value = int(expected[index])
            damage.samples.append((first + index, value, value ^ int(flipped[index])))
