"""Memory patterns as one fused Triton kernel, which touches nothing but the tested words."""

import torch
import triton
import triton.language as tl

from pytest_burnin.workloads import patterns
from pytest_burnin.workloads.patterns import WORDS_LOGGED, Action, Damage, Kind, Pattern

BLOCK_WORDS = 1024
WARPS = 4

_CONSTANT = tl.constexpr(Kind.CONSTANT.value)
_ADDRESS = tl.constexpr(Kind.ADDRESS.value)
_WALKING = tl.constexpr(Kind.WALKING.value)
_GOLDEN_GAMMA = tl.constexpr(patterns.GOLDEN_GAMMA)
_MIX_MULTIPLIER = tl.constexpr(patterns.MIX_MULTIPLIER)
_WORDS_LOGGED = tl.constexpr(WORDS_LOGGED)
# The log holds: wrong words, failing bits, rows taken, then (index, expected, actual) rows.
_LOG_HEADER = tl.constexpr(3)


@triton.jit
def _either(one: tl.tensor, other: tl.tensor) -> tl.tensor:
    return one | other


@triton.jit(do_not_specialize=["first", "key", "flip"])
def sweep_kernel(
    words: tl.tensor,
    log: tl.tensor,
    first: tl.int64,
    key: tl.int64,
    flip: tl.int64,
    kind: tl.constexpr,
    check: tl.constexpr,
    write: tl.constexpr,
    descending: tl.constexpr,
    block_words: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    if descending:
        block = tl.num_programs(0) - 1 - block
    local = block.to(tl.int64) * block_words + tl.arange(0, block_words)
    place = local + first

    if kind == _CONSTANT:
        expected = tl.zeros_like(place) + key
    elif kind == _ADDRESS:
        expected = place << 3
    elif kind == _WALKING:
        expected = (tl.zeros_like(place) + 1) << ((place + key) & 63)
    else:
        expected = (place ^ key) * _GOLDEN_GAMMA
        expected ^= (expected >> 32) & 0xFFFFFFFF
        expected *= _MIX_MULTIPLIER
        expected ^= (expected >> 32) & 0xFFFFFFFF
    expected ^= flip

    if check:
        actual = tl.load(words + local)
        if write:
            tl.store(words + local, ~expected)
        wrong = actual != expected
        wrong_count = tl.sum(wrong.to(tl.int32))
        if wrong_count > 0:
            tl.atomic_or(log + 1, tl.reduce(actual ^ expected, 0, _either))
            # Once the log is full, dead memory costs two atomics a block and not one a word.
            if tl.atomic_add(log, wrong_count.to(tl.int64)) < _WORDS_LOGGED:
                row = tl.atomic_add(log + 2 + tl.zeros_like(local), 1, mask=wrong)
                kept = wrong & (row < _WORDS_LOGGED)
                entry = log + _LOG_HEADER + 3 * row
                tl.store(entry, place, mask=kept)
                tl.store(entry + 1, expected, mask=kept)
                tl.store(entry + 2, actual, mask=kept)
    else:
        tl.store(words + local, expected)


class TritonSweeper:
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        size = _LOG_HEADER.value + 3 * WORDS_LOGGED
        self._log = torch.zeros(size, dtype=torch.int64, device=device)

    def sweep(
        self, words: torch.Tensor, first: int, pattern: Pattern, action: Action, descending: bool
    ) -> None:
        blocks, left_over = divmod(len(words), BLOCK_WORDS)
        if left_over:
            raise ValueError(f"{len(words)} words are not whole blocks of {BLOCK_WORDS}")
        sweep_kernel[(blocks,)](
            words,
            self._log,
            first,
            pattern.key,
            pattern.flip,
            kind=pattern.kind.value,
            check=action is not Action.WRITE,
            write=action is not Action.CHECK,
            descending=descending,
            block_words=BLOCK_WORDS,
            num_warps=WARPS,
        )

    def take_damage(self) -> Damage:
        words, bits, rows, *entries = self._log.tolist()
        if not words:
            return Damage()
        self._log.zero_()
        samples = list(zip(entries[0::3], entries[1::3], entries[2::3], strict=True))
        return Damage(words, bits % 2**64, sorted(samples[:rows]))
