"""One workload on one device: get ready, wait at the barrier, run, and report how it ended."""

from __future__ import annotations

import faulthandler
import gc
import importlib
import importlib.util
import inspect
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

from pytest_burnin.diagnosis.crashes.assertions import own_assertion
from pytest_burnin.diagnosis.crashes.crash_cause import Ending
from pytest_burnin.launch.messages import Parent, encode
from pytest_burnin.launch.protocols.workload import Address, FromWorkload, RankOrders, ToWorkload
from pytest_burnin.results.faults import Fault
from pytest_burnin.results.plain import fields_of
from pytest_burnin.workloads.reporter import Reporter


def _find_workload(address: Address) -> Callable[..., Any]:
    sys.path += [entry for entry in address["path"] if entry not in sys.path]
    if address["file"] is None:
        module = importlib.import_module(address["module"])
    else:
        spec = importlib.util.spec_from_file_location(address["module"], address["file"])
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    workload: Callable[..., Any] = getattr(module, address["name"])
    return workload


def _run(parent: Parent[FromWorkload, ToWorkload], request: RankOrders) -> Ending:
    gc.disable()  # a seventh of torch's import would go on looking for garbage
    from pytest_burnin.workloads.device import name_of, prepare  # here, since torch may not import

    gc.freeze()
    gc.enable()

    def barrier() -> float:
        parent.send({"event": "ready"})
        go = parent.receive()
        if go is None or "at" not in go:
            os._exit(1)
        return go["at"]

    visible = request["ranks"] if request["together"] else 1
    devices = [name_of(request["kind"], ordinal) for ordinal in range(visible)]
    device = devices[request["rank"] if request["together"] else 0]
    prepare(device)
    job, report = request["job"], Reporter(parent.send, barrier)
    rank = request["rank"] + (job["first_rank"] if job else 0)
    offered = {
        "device": device,
        "devices": devices,
        "rank": rank,
        "ranks": job["ranks"] if job else request["ranks"],
        "seed": request["seed"],
        "scratch": request["scratch"],
        "report": report,
    }
    workload = _find_workload(request["workload"])
    parameters = inspect.signature(workload).parameters
    arguments = {name: value for name, value in offered.items() if name in parameters}
    barrier()
    if job:
        from pytest_burnin.workloads.job import join

        join(job, device, rank, request["scratch"], report)
    value = workload(**{**arguments, **request["arguments"]})
    encode({"value": value})  # so that a result that is not JSON is the workload's mistake
    if job:
        barrier()  # a rank that left early would break the others' connections
    return Ending("returned", value=value)


def _describe(error: BaseException, check_module: str) -> Ending:
    if isinstance(error, Fault):
        signature = error.findings[0].signature
        return Ending("fault", str(error), severity=error.severity, signature=signature)
    if said := own_assertion(error, check_module):
        return Ending("fault", said, severity="fail", signature="assertion")
    first_line = str(error).strip().partition("\n")[0]
    return Ending.raised(f"{type(error).__name__}: {first_line}")


def main() -> None:
    parent = Parent[FromWorkload, ToWorkload]()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # the agent asks where a hung workload is
    request = parent.receive()
    if request is None or "at" in request:
        return
    try:
        ending = _run(parent, request)
    except BaseException as error:
        traceback.print_exc()
        ending = _describe(error, request["workload"]["check"])
    sys.stdout.flush()
    parent.send({"event": "ended", "ending": fields_of(ending)})
    os._exit(0)  # CUDA's clean-up can hang on a GPU that has just failed


if __name__ == "__main__":
    main()
