"""Whether the burn-in has enough of a server: else the rest is untested, and loads starve."""

from __future__ import annotations

from pytest_burnin.diagnosis.server_problems import Facts, Problem
from pytest_burnin.results.numbers import counted, size
from pytest_burnin.spec.profile import Profile

_SHARED_ON_PURPOSE = "census.missing_gpus"  # when it is waived
_SLIVER = 0.5  # of the cores or memory, or less. Slurm and kubelet keep some back.


def too_small_a_share(found: Facts, profile: Profile, is_remote: bool) -> Problem | None:
    """The `cpu` profile on this machine tests whatever a laptop or container has to give."""
    share, has_gpus = found.get("share"), profile.device.kind == "gpu"
    gate = profile.gates.get(_SHARED_ON_PURPOSE)
    if not share or not (has_gpus or is_remote) or (gate and gate.waived):
        return None
    # A container with some of the GPUs is due as much of the rest. The census never passes it.
    due = 1.0
    if has_gpus and len(found["gpus"]) < len(found["on_bus"]):
        due = len(found["gpus"]) / len(found["on_bus"])
    lacks = []
    if share["cores"] and share["cores_given"] <= _SLIVER * due * share["cores"]:
        lacks.append(f"only {share['cores_given']:g} of its {counted(share['cores'], 'core')}")
    if due == 1 and share["memory"] and share["memory_given"] <= _SLIVER * share["memory"]:
        lacks.append(f"only {size(share['memory_given'])} of its {size(share['memory'])} of memory")
    if due == 1 and (nodes := share["nodes_withheld"]):
        lacks.append(f"no use of NUMA node {', '.join(map(str, nodes))}")
    if has_gpus and (files := share["gpus_withheld"]):
        lacks.append(f"no access to {', '.join(files)}")
    if not lacks:
        return None
    fix = "give it the whole server"
    fix += " (salloc --exclusive --mem=0; no container limit, taskset or numactl)"
    fix += f" or, if it is meant to be shared, waive {_SHARED_ON_PURPOSE}" * has_gpus
    return Problem("setup.partial_server", f"the burn-in has {' and '.join(lacks)}; {fix}")
