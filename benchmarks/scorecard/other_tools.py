"""Models of the rules that other tools judge products by. They are not those tools' code.

Every device repeats one product. Its results are as large as those of gpu-burn's inputs, since
large numbers let a tolerance see the most bits.
"""

from __future__ import annotations

import functools
import time

import torch
from bit_faults import FAULTY, Striker

from pytest_burnin.workloads.number_types import NUMBER_TYPES, multiply

MODELS = ("Model of gpu-burn", "Model of DCGM", "Model of gpu-fryer")
PRODUCTS_IN_A_RUN = 16

TOLERANCES = {"fp32": 0.001, "fp64": 1e-7}  # for the types that gpu-burn multiplies

_LEAST_SHARE_OF_THE_FASTEST = 0.9
_SIDE, _DEPTH = 32, 512
_MEAN_RESULT = 8192 * 5**2  # of 8,192 terms, with factors from 0 to 10


@functools.cache
def _operands(type_name: str, seed: int) -> tuple[torch.Tensor, ...]:
    number_type, generator = NUMBER_TYPES[type_name], torch.Generator().manual_seed(seed)
    values = torch.rand(2 * _SIDE, _DEPTH, generator=generator, dtype=torch.float64)
    return (values * 2 * (_MEAN_RESULT / _DEPTH) ** 0.5).to(number_type.operand).chunk(2)


def alarms(type_name: str, seed: int, striker: Striker | None) -> tuple[bool, bool, bool]:
    """Whether each of `MODELS` fails any of three devices."""
    a, b = _operands(type_name, seed)
    results = torch.zeros(3, PRODUCTS_IN_A_RUN, _SIDE, _SIDE, dtype=NUMBER_TYPES[type_name].output)
    seconds: list[list[float]] = [[], [], []]
    for turn in range(PRODUCTS_IN_A_RUN):
        for device, taken in enumerate(seconds):
            began = time.perf_counter()
            multiply(a, b, results[device, turn])
            taken.append(time.perf_counter() - began)
    for product in results[FAULTY] if striker else ():  # afterwards, as a fault takes no time
        striker.strike(product)
    values, best = results.double(), [min(taken) for taken in seconds]
    differs = bool(((values - values[:, :1]).abs() > TOLERANCES[type_name]).any())  # False for NaN
    has_nan = bool(values.isnan().any())
    return differs, differs or has_nan, min(best) / max(best) < _LEAST_SHARE_OF_THE_FASTEST
