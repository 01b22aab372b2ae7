"""Product sizes. They follow from what the device is, never from a timing, so that like devices
do the same work and can vote on it."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch


class Shape(NamedTuple):
    """A `side` x `depth` by `depth` x `side` product."""

    side: int
    depth: int

    @property
    def operations(self) -> int:
        return 2 * self.side * self.side * self.depth


# Checking costs the same at any depth, so faster types get deeper products to keep it under 2%.
_GPU_DEPTH = {
    "fp64": 16384,
    "fp32": 8192,
    "tf32": 32768,
    "fp16": 32768,
    "bf16": 32768,
    "fp8": 65536,
    "int8": 131072,
}
_FULL_RATE_FP64 = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}
_SLOW_FP64_DEPTH = 512


def shape_for(type_name: str, device: torch.device) -> Shape:
    return _gpu_shape(type_name, device) if device.type == "cuda" else _cpu_shape(type_name)


def _gpu_shape(type_name: str, device: torch.device) -> Shape:
    properties = torch.cuda.get_device_properties(device)
    gibibytes = properties.total_memory / 2**30
    side = 8192 if gibibytes >= 30 else 4096 if gibibytes >= 7 else 2048
    if type_name == "fp64" and (properties.major, properties.minor) not in _FULL_RATE_FP64:
        return Shape(side, _SLOW_FP64_DEPTH)
    return Shape(side, _GPU_DEPTH[type_name])


def _cpu_shape(type_name: str) -> Shape:
    # Without instructions for a type, torch falls back to loops that can be 100 times slower.
    side, depth = (256, 8192) if _cpu_has_instructions_for(type_name) else (128, 4096)
    if type_name == "fp64":
        depth //= 2
    return Shape(side * math.ceil(math.sqrt(torch.get_num_threads())), depth)


def _cpu_has_instructions_for(type_name: str) -> bool:
    if type_name in ("fp64", "fp32", "tf32"):
        return True
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return False
    if type_name == "bf16":
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    if type_name == "fp16":
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return type_name == "int8" and torch.backends.cpu.get_cpu_capability() == "AVX512"
