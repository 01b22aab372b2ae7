"""A slowdown that most servers of a rack show is the rack's, and condemns none of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from pytest_burnin.results.faults import Finding
from pytest_burnin.results.records import Reading
from pytest_burnin.results.widespread import is_most
from pytest_burnin.spec.host_lists import fold
from pytest_burnin.targets.gpus import Gpu, PerGpu
from pytest_burnin.targets.group.fixtures import Group
from pytest_burnin.targets.shared_faults import COOLING, SUPPLIES, as_one_if_shared

OF_THE_RACK = "signatures of the rack"  # in its notes

# By gate: the signature, and where to look in one server and in the rack. A slowdown has the
# signature under which the watch journalled it, so that it is reported once.
_GATES = {
    "rack.load.brake": ("slowdown.brake", SUPPLIES, "the rack's power feeds"),
    "rack.load.thermal": ("slowdown.thermal", COOLING, "the rack's cooling"),
    "rack.load.slower": ("rack.load.slower", COOLING, "the rack's cooling and power"),
}


def unless_braked(rack: Group, readings: PerGpu[Any], brakes: PerGpu[Any]) -> dict[Gpu, Any]:
    """Without the GPUs that were held down by a brake for which the rack has failed."""
    if _GATES["rack.load.brake"][0] not in rack.notes.get(OF_THE_RACK, ()):
        return readings
    braked = {gpu for gpu, each in brakes.items() if isinstance(each, Reading) and each.value}
    return {gpu: each for gpu, each in readings.items() if gpu not in braked}


def blame(
    rack: Group, gate: str, readings: PerGpu[Any], in_hot_air: Collection[str] = ()
) -> dict[Any, Any]:
    """Each miss goes to its GPU, its server or the rack. Those `in_hot_air` go to the rack."""
    signature, in_a_server, in_the_rack = _GATES[gate]
    limit = rack.profile.gates[gate].max
    missed: dict[Gpu, Reading] = {
        gpu: replace(each, findings=(Finding("fail", signature, each.explanation),))
        for gpu, each in readings.items()
        if isinstance(each, Reading) and limit is not None and each.value > limit
    }
    hosts, servers = {gpu.host for gpu in missed}, len({gpu.host for gpu in readings})
    # One slow GPU in each of a few servers is a few bad GPUs. A supply may brake only some.
    is_widespread = gate != "rack.load.slower" or is_most(len(missed), len(readings))
    if is_most(len(hosts), servers) and is_widespread:
        why = f"{len(hosts)} of its {servers} servers show this"
    else:
        hosts &= set(in_hot_air)
        why = f"the air is too hot in front of {fold(hosts)}"

    blamed: dict[Any, Any] = {}
    if shared := {gpu: each for gpu, each in missed.items() if gpu.host in hosts}:
        gpu, worst = max(shared.items(), key=lambda item: item[1].value)
        message = (
            f"{why}, so no server is blamed; look at {in_the_rack} first. "
            f"{gpu}: {worst.explanation.partition(';')[0]}"
        )
        blamed[None] = Reading(worst.value, findings=(Finding("fail", signature, message),))
        rack.notes[OF_THE_RACK] = sorted({*rack.notes.get(OF_THE_RACK, ()), signature})
    by_host: dict[str, PerGpu[Any]] = defaultdict(PerGpu)
    for gpu in (gpu for gpu in readings if gpu not in shared):
        by_host[gpu.host][gpu] = missed.get(gpu, readings[gpu])
    for host, own in by_host.items():
        misses = own.map(lambda each: Reading(0) if isinstance(each, Reading) else each)
        misses |= {gpu: missed[gpu] for gpu in own if gpu in missed}
        whole = as_one_if_shared(misses, in_a_server)
        blamed |= {rack[host]: whole} if isinstance(whole, Reading) else own
    return blamed
