"""Allocates the memory to be tested."""

from __future__ import annotations

import contextlib

import psutil
import torch

from pytest_burnin.diagnosis.measurements.bandwidth_limits import MOST_OF_A_HOST
from pytest_burnin.results.faults import CannotJudge
from pytest_burnin.results.numbers import size

_PAGE_BYTES = 2 * 2**20
_GPU_CHUNK_BYTES = 2**30
_CPU_CHUNK_BYTES = 64 * 2**20
_MOST_OF_A_GPU = 0.97
_MOST_OF_SHARED_MEMORY = 0.75  # as for the host's own test
# What an idle GPU may have in use: our CUDA context, and the last 4% that the driver does not
# reclaim from the page cache.
_MOST_SHARE_IN_USE, _MOST_BYTES_IN_USE = 0.05, 2 * 2**30


def _is_the_hosts(device: torch.device) -> bool:
    """An integrated GPU, such as a GB10, has no memory of its own."""
    return device.type != "cuda" or bool(torch.cuda.get_device_properties(device).is_integrated)


def free_bytes(device: torch.device) -> int:
    if _is_the_hosts(device):
        return int(psutil.virtual_memory().available)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    least = total - max(_MOST_SHARE_IN_USE * total, _MOST_BYTES_IN_USE)
    if free < _MOST_OF_A_GPU * total:
        free = max(free, _evict_the_page_cache(device, _MOST_OF_A_GPU * total))
    if free < least:
        raise CannotJudge(
            f"only {size(free)} of {size(total)} of memory is free, so the rest cannot be "
            "tested; stop whatever else uses this GPU or, on a Grace, empty the host's tmpfs "
            "and drop its page cache",
            signature="gpu.busy",
        )
    return free


def _evict_the_page_cache(device: torch.device, most: float) -> int:
    """Returns how many bytes could be allocated.

    On a Grace, Linux caches files in the GPU's memory. CUDA counts that as used, and the driver
    reclaims it only to satisfy an allocation.
    """
    held: list[torch.Tensor] = []
    with contextlib.suppress(torch.OutOfMemoryError):
        while (len(held) + 1) * _GPU_CHUNK_BYTES <= most:
            held.append(torch.empty(_GPU_CHUNK_BYTES, dtype=torch.uint8, device=device))
    allocatable = len(held) * _GPU_CHUNK_BYTES + torch.cuda.mem_get_info(device)[0]
    held.clear()
    torch.cuda.empty_cache()
    return allocatable


def allocate(device: torch.device, wanted: int, free: int) -> list[torch.Tensor]:
    """`wanted` bytes as at least two chunks of int64 words. Anything less is an error."""
    largest = _GPU_CHUNK_BYTES if device.type == "cuda" else _CPU_CHUNK_BYTES
    if _is_the_hosts(device) and wanted > free * MOST_OF_A_HOST:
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
    wanted = amount * free if amount <= 1 else amount
    if device.type == "cuda" and _is_the_hosts(device):
        return int(min(wanted, free * _MOST_OF_SHARED_MEMORY))
    # A bounded size is a way to save time, and a small GPU may have less than the bound.
    is_bounded = device.type == "cuda" and amount > 1
    return int(min(wanted, free * _MOST_OF_A_GPU) if is_bounded else wanted)


def _not_allocated(wanted: int, reason: str) -> CannotJudge:
    return CannotJudge(
        f"could not allocate the {size(wanted)} of memory to be tested: {reason}",
        signature="memory.not_allocated",
    )
