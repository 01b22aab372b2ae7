"""Decide whether GPU servers are fit to give to a customer, with pytest."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_burnin.gates.fleet import Fleet
    from pytest_burnin.gates.gate import Gate
    from pytest_burnin.plugin.run_config import Burnin
    from pytest_burnin.results.evidence import Evidence
    from pytest_burnin.results.faults import CannotJudge, Fault, HardwareFault, NotApplicable
    from pytest_burnin.results.records import Part, Reading, Unmeasured
    from pytest_burnin.targets.gpus import Gpu, Gpus, PerGpu
    from pytest_burnin.targets.group.fixtures import Cluster, Rack
    from pytest_burnin.targets.server import CommandResult, Server

__version__ = "0.1.0"

__all__ = [
    "Burnin",
    "CannotJudge",
    "Cluster",
    "CommandResult",
    "Evidence",
    "Fault",
    "Fleet",
    "Gate",
    "Gpu",
    "Gpus",
    "HardwareFault",
    "NotApplicable",
    "Part",
    "PerGpu",
    "Rack",
    "Reading",
    "Server",
    "Unmeasured",
]

# Every pytest run imports this file, so each name is loaded on first use.
_MODULE_OF = {
    "Burnin": "plugin.run_config",
    "CannotJudge": "results.faults",
    "Cluster": "targets.group.fixtures",
    "CommandResult": "targets.server",
    "Evidence": "results.evidence",
    "Fault": "results.faults",
    "Fleet": "gates.fleet",
    "Gate": "gates.gate",
    "Gpu": "targets.gpus",
    "Gpus": "targets.gpus",
    "HardwareFault": "results.faults",
    "NotApplicable": "results.faults",
    "Part": "results.records",
    "PerGpu": "targets.gpus",
    "Rack": "targets.group.fixtures",
    "Reading": "results.records",
    "Server": "targets.server",
    "Unmeasured": "results.records",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
