"""Finds the model of each workload that a load declares."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

from pytest_burnin.launch.protocols.workload import Address
from pytest_burnin.loads import shipped_loads
from pytest_burnin.results.faults import CannotJudge
from pytest_burnin.simulation.job import Steps

NOT_MODELLED = "simulation.not_modelled"


class Modelled(NamedTuple):
    run: Callable[..., Steps[Any]]
    # About how long it takes, from its arguments and the number of devices.
    seconds: Callable[[Mapping[str, Any], int], float] = lambda given, _: given.get("seconds", 0)
    samples: int | None = None  # in all, for a load whose gates need only a few
    is_a_soak: bool = False


def paced(**pace: Any) -> Callable[[Callable[..., Steps[Any]]], Modelled]:
    """For a model that needs other than `Modelled`'s defaults."""
    return functools.partial(Modelled, **pace)


def modelled(address: Address) -> Modelled:
    module, name = address["module"], address["name"]
    if any(f"{module}:{name}" in load.workloads for load in shipped_loads()):
        model = getattr(import_module(f"{module.partition('.workload')[0]}.model"), name)
        return model if isinstance(model, Modelled) else Modelled(model)
    raise CannotJudge(
        f"this server is simulated, and has no model of the workload {name}; "
        "run this check on a real server",
        signature=NOT_MODELLED,
    )
