"""A verified all-reduce among the devices of one server."""

from __future__ import annotations

import os
from typing import Any

from pytest_burnin.checks.collectives.workload import Rounds
from pytest_burnin.workloads.job import join_within_a_server
from pytest_burnin.workloads.reporter import Reporter


def all_reduce(
    device: str,
    seed: int,
    rank: int,
    ranks: int,
    scratch: str,
    report: Reporter,
    seconds: float,
    meeting: str,
) -> dict[str, Any]:
    """Until `seconds` have passed, or any rank gets a wrong sum."""
    os.environ["NCCL_DEBUG"] = "INFO"  # so that the log names the transport
    join_within_a_server(device, rank, ranks, os.path.join(scratch, meeting))
    rounds = Rounds("all-reduce", device, rank, ranks, seed, report)
    speed = rounds.timed(seconds)
    report.wait_for_others()  # a rank that left early would break the others' connections
    return {
        "sums": rounds.checked,
        "damage": rounds.damage,
        "bytes": rounds.exchange.values.nbytes,
        "speed": speed,
    }
