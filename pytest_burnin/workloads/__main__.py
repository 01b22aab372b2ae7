"""One workload on one device: get ready, wait at the barrier, run, and report how it ended."""

from __future__ import annotations

import faulthandler
import importlib
import importlib.util
import inspect
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

from pytest_burnin.launch.messages import Message, Parent, encode
from pytest_burnin.results.faults import CannotJudge, Fault
from pytest_burnin.workloads.reporter import Reporter


def _prepare_device(kind: str) -> str:
    """Start-up takes seconds and varies, so it is done before the barrier."""
    import torch

    if kind == "cpu":
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        return "cpu"
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise CannotJudge(
            f"torch {torch.__version__} was built without CUDA; install a CUDA build of torch",
            signature="setup.no_cuda",
        )
    torch.zeros(1, device="cuda:0").item()
    return "cuda:0"


def _find_workload(address: dict[str, Any]) -> Callable[..., Any]:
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


def _run(parent: Parent, request: Message) -> Message:
    offered = {
        "device": _prepare_device(request["kind"]),
        "seed": request["seed"],
        "scratch": request["scratch"],
        "report": Reporter(parent.send),
    }
    workload = _find_workload(request["workload"])
    parameters = inspect.signature(workload).parameters
    arguments = {name: value for name, value in offered.items() if name in parameters}
    parent.send({"event": "ready"})
    if parent.receive() is None:
        os._exit(1)
    ending = {"kind": "returned", "value": workload(**{**arguments, **request["arguments"]})}
    encode(ending)  # so that a result that is not JSON is reported as the workload's mistake
    return ending


def _describe(error: BaseException, check_file: str | None) -> Message:
    if isinstance(error, Fault):
        signature = error.findings[0].signature
        return {
            "kind": "fault",
            "severity": error.severity,
            "signature": signature,
            "message": str(error),
        }
    last_frame = traceback.extract_tb(error.__traceback__)[-1]
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, AssertionError) and last_frame.filename == check_file:
        message = first_line or str(last_frame.line)
        return {"kind": "fault", "severity": "fail", "signature": "assertion", "message": message}
    return {"kind": "raised", "message": f"{type(error).__name__}: {first_line}"}


def main() -> None:
    parent = Parent()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # the agent asks where a hung workload is
    request = parent.receive()
    if request is None:
        return
    try:
        ending = _run(parent, request)
    except BaseException as error:
        traceback.print_exc()
        ending = _describe(error, request["workload"]["file"])
    sys.stdout.flush()
    parent.send({"event": "ended", "ending": ending})
    os._exit(0)  # CUDA's clean-up can hang on a GPU that has just failed


if __name__ == "__main__":
    main()
