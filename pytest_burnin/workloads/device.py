"""The few things that differ between a CUDA device and a processor."""

from __future__ import annotations

import hashlib
import time

import torch


def derive_seed(*parts: object) -> int:
    """A 63-bit seed for one piece of work, the same on every machine."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "big") >> 1


def host_buffer(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Host memory that `device` can copy into without stalling its queue."""
    return torch.empty(count, dtype=dtype, pin_memory=device.type == "cuda")


class Stamp:
    """A point in the device's queue of work.

    On a GPU it is read from the device's clock, so a busy host does not make the GPU look slow.
    """

    def __init__(self, device: torch.device) -> None:
        self._host_time = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            self._event.record()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: Stamp) -> float:
        self.wait()
        if earlier._event is None or self._event is None:
            return self._host_time - earlier._host_time
        return float(earlier._event.elapsed_time(self._event)) / 1000
