"""Runs a check's command on the server."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_burnin.agent.supervisor import Supervisor
from pytest_burnin.launch.child import Stopwatch, wait_for
from pytest_burnin.launch.protocols.agent import Ran
from pytest_burnin.results.faults import CannotJudge

_MOST_OUTPUT_BYTES = 64 * 2**20
_SECONDS_TO_CLEAN_UP = 2.0  # within the time that an interrupted worker gives its agent


def run_command(supervisor: Supervisor, argv: Sequence[str], timeout: float) -> Ran:
    try:
        child = supervisor.start(argv, speaks=False)
    except OSError as error:
        raise CannotJudge(
            f"cannot run {argv[0]!r}: {error.strerror}", signature="command.missing"
        ) from None
    child.hang_up()
    watch, cut_short = Stopwatch(), None
    try:
        while child.returncode is None and not cut_short:
            supervisor.tick()
            if len(child.output) > _MOST_OUTPUT_BYTES:
                cut_short = f"printed more than {_MOST_OUTPUT_BYTES // 2**20} MiB"
                del child.output[2**20 :]
            elif child.returncode is None and watch.seconds() > timeout:
                cut_short = f"did not finish in {timeout:g}s"
        return {
            "returncode": child.returncode,
            "stdout": child.output.decode(errors="replace"),
            "stderr": child.log,
            "cut_short": cut_short,
        }
    finally:
        # If dcgmi is only killed, the host engine goes on with its diagnostic.
        child.interrupt()
        wait_for([child], _SECONDS_TO_CLEAN_UP)
