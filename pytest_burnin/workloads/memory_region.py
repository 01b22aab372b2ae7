"""Takes the memory to be tested."""

from __future__ import annotations

import psutil
import torch

from pytest_burnin.diagnosis.bounds import MOST_OF_A_HOST
from pytest_burnin.diagnosis.wording import size
from pytest_burnin.results.faults import CannotJudge

_PAGE_BYTES = 2 * 2**20
_GPU_CHUNK_BYTES = 2**30
_CPU_CHUNK_BYTES = 64 * 2**20
_MOST_OF_A_GPU = 0.97
_LEAST_FREE_ON_AN_IDLE_GPU = 0.8


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    if free < total * _LEAST_FREE_ON_AN_IDLE_GPU:
        raise CannotJudge(
            f"only {size(free)} of {size(total)} of memory is free, so the rest cannot be "
            "tested; stop whatever else uses this GPU",
            signature="gpu.busy",
        )
    return free


def allocate(device: torch.device, wanted: int, free: int) -> list[torch.Tensor]:
    """`wanted` bytes as at least two chunks of int64 words. Anything less is an error."""
    if device.type == "cuda":
        largest = _GPU_CHUNK_BYTES
    else:
        largest = _CPU_CHUNK_BYTES
        if wanted > free * MOST_OF_A_HOST:
            raise _not_allocated(wanted, f"only {size(free)} is available")
    pages = max(2, -(-wanted // _PAGE_BYTES))
    chunk_pages = min(largest // _PAGE_BYTES, pages // 2)
    chunks: list[torch.Tensor] = []
    for taken in range(0, pages, chunk_pages):
        words = min(chunk_pages, pages - taken) * _PAGE_BYTES // 8
        try:
            chunks.append(torch.empty(words, dtype=torch.int64, device=device))
        except (RuntimeError, MemoryError) as error:
            if device.type == "cuda" and not isinstance(error, torch.OutOfMemoryError):
                raise
            raise _not_allocated(wanted, f"it ran out after {size(taken * _PAGE_BYTES)}") from error
    return chunks


def bytes_wanted(device: torch.device, amount: float, free: int) -> int:
    """`amount` is a share of free memory if it is at most 1, else bytes."""
    if amount <= 1:
        return int(amount * free)
    # A bounded size is a way to save time, and a small GPU may have less than the bound.
    return int(min(amount, free * _MOST_OF_A_GPU) if device.type == "cuda" else amount)


def _not_allocated(wanted: int, reason: str) -> CannotJudge:
    return CannotJudge(
        f"could not allocate the {size(wanted)} of memory to be tested: {reason}",
        signature="memory.not_allocated",
    )
