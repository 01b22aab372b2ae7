"""Faults planted in the memory under test."""

import mmap
import time

import planted_memory
import pytest
import torch

from pytest_burnin import CannotJudge
from pytest_burnin.checks.memory import workload as memory
from pytest_burnin.workloads.patterns import Action, TorchSweeper
from pytest_burnin.workloads.reporter import Reporter

SIZE = 4 * 2**20
PATTERNS = {"address", "moving inversions", "walking bits", "random", "retention", "copy"}


def run(device="cpu", amount=SIZE, seed=1, retention=0.0):
    return memory.check_memory(device, seed, Reporter(lambda _: None), amount, 0, retention)


def caught_by(result):
    return {pattern for pattern, wrong in result["words_wrong"].items() if wrong}


@pytest.mark.parametrize("seed", range(20))
def test_clean_memory_raises_no_alarm(seed):
    result = run(seed=seed)
    assert result["words_wrong"] == dict.fromkeys(PATTERNS, 0)
    assert result["bytes"] == SIZE
    assert min(result["words_checked"].values()) >= SIZE / 16
    assert result["bandwidth"] > 0


@pytest.mark.parametrize("value", [0, 1])
@pytest.mark.parametrize("bit", [0, 31, 63])
def test_a_stuck_bit_is_found_with_its_offset_and_mask(device, monkeypatch, bit, value):
    cell = planted_memory.StuckCell(monkeypatch.setattr, word=70_001, bit=bit, value=value)
    if device != "cpu":  # Triton's writes do not pass through torch
        from pytest_burnin.workloads.pattern_kernels import sweep_kernel

        monkeypatch.setattr(sweep_kernel, "pre_run_hooks", [lambda *_, **__: cell.hold()])
    with cell:
        result = run(device)
    assert caught_by(result) >= PATTERNS - {"copy"}
    for sweep in result["bad_sweeps"]:
        (word,) = sweep["samples"]
        assert int(word["offset"], 16) == 8 * 70_001
        assert int(word["mask"], 16) == int(sweep["bits"], 16) == 1 << bit
        assert int(word["actual"], 16) >> bit & 1 == value


def test_two_addresses_that_are_one_page_are_found(monkeypatch):
    planted_memory.aliased_page(monkeypatch.setattr, page=1, alias_of=100)
    first = run()["bad_sweeps"][0]
    assert (first["pattern"], first["words"]) == ("address", mmap.PAGESIZE / 8)
    assert int(first["samples"][0]["offset"], 16) == mmap.PAGESIZE
    assert int(first["samples"][0]["actual"], 16) == 100 * mmap.PAGESIZE


def test_two_chunks_that_are_one_are_found(device, monkeypatch):
    planted_memory.aliased_chunk(monkeypatch.setattr)
    result = run(device)
    assert caught_by(result) >= {"address", "moving inversions", "random"}
    assert result["bad_sweeps"][0]["words"] == SIZE / 16


def test_a_bit_that_fades_is_found_only_after_the_pause(device, monkeypatch):
    cell = planted_memory.StuckCell(monkeypatch.setattr, word=9, bit=4, value=0)
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: (sleep(seconds), cell.hold()))
    assert caught_by(run(device, retention=0.05)) == {"retention"}


def test_everything_is_written_before_anything_is_read(monkeypatch):
    calls, sweep = [], TorchSweeper.sweep

    def recording(self, words, first, pattern, action, descending):
        calls.append((action, first))
        sweep(self, words, first, pattern, action, descending)

    monkeypatch.setattr(TorchSweeper, "sweep", recording)
    run()
    del calls[-1 - 2 * memory._COPIES_TIMED :]  # these are the timed copies'
    sweeps = list(zip(calls[::2], calls[1::2], strict=True))
    assert all(a[0] == b[0] and {a[1], b[1]} == {0, SIZE // 16} for a, b in sweeps)
    assert any(a == (Action.CHECK_AND_INVERT, SIZE // 16) for a, _ in sweeps), "none descends"


def test_memory_that_cannot_be_allocated_is_an_error(device, monkeypatch):
    def refuse(chunk, number):
        if number:
            raise torch.OutOfMemoryError("out of memory")
        return chunk

    planted_memory.on_tested_memory(monkeypatch.setattr, refuse)
    with pytest.raises(CannotJudge, match=r"the 4 MiB of memory .* ran out after 2 MiB"):
        run(device)


def test_more_than_the_host_has_is_refused_before_the_kernel_kills_anything():
    with pytest.raises(CannotJudge, match=r"only .* is available"):
        run(amount=2**50)


@pytest.mark.real_gpu
@pytest.mark.parametrize("device", ["cuda:0"])
def test_a_gpu_is_covered_to_95_percent_by_the_fused_kernels(device):
    result = run(device, amount=0.97)
    torch.cuda.empty_cache()
    assert result["bytes"] >= 0.95 * result["free_bytes"]
    assert result["kernels"] == "triton"
    assert not caught_by(result)
