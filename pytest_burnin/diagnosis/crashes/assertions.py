"""An assertion in a check speaks of the hardware, and one in a library speaks of a bug.

This is the rule for a check and its fixtures, for its work on each server, and for its workloads.
"""

from __future__ import annotations

import traceback


class RunningCheck:
    """A worker runs one check at a time, on any number of threads."""

    module = ""


def own_assertion(error: BaseException, check_module: str) -> str | None:
    """Its message, if it is an `assert` or a `pytest.fail` in the check's file or a conftest."""
    # By name, since a workload's process need not have pytest.
    is_pytest_fail = type(error).__name__ == "Failed" and not isinstance(error, Exception)
    if not (is_pytest_fail or isinstance(error, AssertionError)):
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = (str(frame.f_globals.get("__name__")) for frame in reversed(frames))
    raised_in = next((module for module in modules if not module.startswith("_pytest.")), None)
    if raised_in != check_module and str(raised_in).rpartition(".")[2] != "conftest":
        return None
    first_line = str(error).strip().partition("\n")[0]
    return first_line or traceback.extract_tb(error.__traceback__)[-1].line or "an assertion failed"
