"""Which model stands in for which workload."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from pytest_burnin.launch.messages import Message
from pytest_burnin.results.faults import CannotJudge
from pytest_burnin.simulation.workloads import collectives, compute, memory, rack, traffic, training
from pytest_burnin.simulation.workloads.job import Steps

NOT_MODELLED = "simulation.not_modelled"


class Modelled(NamedTuple):
    run: Callable[..., Steps[Any]]
    # About how long it takes, from its arguments and the number of devices.
    seconds: Callable[[Message, int], float] = lambda arguments, _: arguments.get("seconds", 0)
    samples: int | None = None  # in all, for a load whose gates need only a few
    is_a_soak: bool = False


_MODELS = {
    "compute:burn": Modelled(compute.burn, lambda a, _: a["seconds"] * len(a["types"])),
    "compute:step_power": Modelled(compute.step_power),
    "compute:save_product": Modelled(compute.save_product),
    "compute:compare_product": Modelled(compute.compare_product),
    "training:train": Modelled(training.train, lambda a, _: a["steps"] * training.SECONDS_PER_STEP),
    "memory:check_memory": Modelled(
        memory.check_memory, lambda a, _: a["seconds"] + 2 * a["retention"]
    ),
    "copies:host_copies": Modelled(traffic.host_copies),
    "copies:pair_copies": Modelled(traffic.pair_copies, lambda a, n: a["seconds"] * n * (n - 1)),
    "all_reduce:all_reduce": Modelled(traffic.all_reduce),
    "rack:hold_and_step": Modelled(rack.hold_and_step, lambda a, _: a["hold"], samples=40),
    "collectives:collective": Modelled(collectives.collective, samples=4),
    "collectives:soak": Modelled(collectives.soak, samples=1, is_a_soak=True),
    "data_parallel:train": Modelled(collectives.train, samples=4),
}
_BY_ADDRESS = {f"pytest_burnin.workloads.{name}": model for name, model in _MODELS.items()}


def modelled(address: Message) -> Modelled:
    if model := _BY_ADDRESS.get(f"{address['module']}:{address['name']}"):
        return model
    raise CannotJudge(
        f"this server is simulated, and the workload {address['name']} is not modelled; "
        "run this check on a real server",
        signature=NOT_MODELLED,
    )
