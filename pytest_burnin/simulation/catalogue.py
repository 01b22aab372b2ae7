"""Which model stands in for which workload."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from pytest_burnin.checks.collectives import model as collectives
from pytest_burnin.checks.compute import model as compute
from pytest_burnin.checks.memory import model as memory
from pytest_burnin.checks.pcie import model as traffic
from pytest_burnin.checks.power import model as rack
from pytest_burnin.checks.training import model as training
from pytest_burnin.launch.messages import Message
from pytest_burnin.results.faults import CannotJudge
from pytest_burnin.simulation.job import Steps

NOT_MODELLED = "simulation.not_modelled"


class Modelled(NamedTuple):
    run: Callable[..., Steps[Any]]
    # About how long it takes, from its arguments and the number of devices.
    seconds: Callable[[Message, int], float] = lambda arguments, _: arguments.get("seconds", 0)
    samples: int | None = None  # in all, for a load whose gates need only a few
    is_a_soak: bool = False


_MODELS = {
    "compute.workload:burn": Modelled(compute.burn, lambda a, _: a["seconds"] * len(a["types"])),
    "compute.workload:step_power": Modelled(compute.step_power),
    "compute.workload:save_product": Modelled(compute.save_product),
    "compute.workload:compare_product": Modelled(compute.compare_product),
    "training.workload.replay:train": Modelled(
        training.train, lambda a, _: a["steps"] * training.SECONDS_PER_STEP
    ),
    "memory.workload:check_memory": Modelled(
        memory.check_memory, lambda a, _: a["seconds"] + 2 * a["retention"]
    ),
    "pcie.workload:host_copies": Modelled(traffic.host_copies),
    "pcie.workload:pair_copies": Modelled(
        traffic.pair_copies, lambda a, n: a["seconds"] * n * (n - 1)
    ),
    "nvlink.workload:all_reduce": Modelled(traffic.all_reduce),
    "power.workload:hold_and_step": Modelled(
        rack.hold_and_step, lambda a, _: a["hold"], samples=40
    ),
    "collectives.workload:collective": Modelled(collectives.collective, samples=4),
    "collectives.workload:soak": Modelled(collectives.soak, samples=1, is_a_soak=True),
    "training.workload.data_parallel:train": Modelled(collectives.train, samples=4),
}
_BY_ADDRESS = {f"pytest_burnin.checks.{name}": model for name, model in _MODELS.items()}


def modelled(address: Message) -> Modelled:
    if model := _BY_ADDRESS.get(f"{address['module']}:{address['name']}"):
        return model
    raise CannotJudge(
        f"this server is simulated, and the workload {address['name']} is not modelled; "
        "run this check on a real server",
        signature=NOT_MODELLED,
    )
