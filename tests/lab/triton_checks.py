"""Run as a script: Triton chooses between its interpreter and its compiler when it is imported."""

import itertools
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from pytest_burnin.workloads.pattern_kernels import BLOCK_WORDS, TritonSweeper, sweep_kernel
from pytest_burnin.workloads.patterns import WORDS_LOGGED, Action, Kind, Pattern, TorchSweeper

CPU = torch.device("cpu")
WORDS = 2 * BLOCK_WORDS


def trace(sweeper, pattern, first, descending):
    """All that a sweeper writes and finds, with two words damaged and then all of them."""
    words = torch.zeros(WORDS, dtype=torch.int64)
    sweeper.sweep(words, first, pattern, Action.WRITE, descending)
    written = words.tolist()
    words[5] ^= -(2**63)
    words[-1] ^= 0b101
    sweeper.sweep(words, first, pattern, Action.CHECK_AND_INVERT, descending)
    two = sweeper.take_damage()
    sweeper.sweep(words, first, ~pattern, Action.CHECK, descending)
    none = sweeper.take_damage()
    sweeper.sweep(words, first, pattern, Action.CHECK, descending)
    every = sweeper.take_damage()
    assert (two.words, two.bits, none.words) == (2, 2**63 + 0b101, 0)
    assert (every.words, every.bits, len(every.samples)) == (WORDS, 2**64 - 1, WORDS_LOGGED)
    return written, two, words.tolist()


def interpret():
    for kind, (key, first, descending) in itertools.product(
        Kind, [(1, 0, False), (2**62 + 12345, 2**34 + 1024, True)]
    ):
        fused, plain = (
            trace(sweeper(CPU), Pattern(kind, key), first, descending)
            for sweeper in (TritonSweeper, TorchSweeper)
        )
        assert fused == plain, kind
        print("same as torch")


def compile_for_hopper():
    actions = [(False, True, False), (True, False, False), (True, True, True)]
    for kind, (check, write, descending) in itertools.product(Kind, actions):
        constants = {"kind": kind.value, "check": check, "write": write, "descending": descending}
        constants["block_words"] = BLOCK_WORDS
        types = {"words": "*i64", "log": "*i64", "first": "i64", "key": "i64", "flip": "i64"}
        source = ASTSource(sweep_kernel, types | dict.fromkeys(constants, "constexpr"), constants)
        kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32))
        assert kernel.asm["cubin"].startswith(b"\x7fELF")
        assert ("ld.global" in kernel.asm["ptx"]) == check
        print("built for sm_90")


{"interpret": interpret, "compile": compile_for_hopper}[sys.argv[1]]()
