"""Whether a job that broke may be held against hardware follows from causes, never from words."""

import signal
from dataclasses import replace

import pytest

from pytest_burnin.diagnosis.crashes.crash_cause import Ending, explain
from pytest_burnin.diagnosis.crashes.rank_failure import Rank, first_to_fail
from pytest_burnin.results.parts import Part


def rank(host, ending, seconds=5):
    ending = replace(ending, started=True, seconds=seconds)
    finding = explain(ending, shipped=True)
    return Rank(host, Part(host), replace(finding, message=f"{host}: {finding.message}"), ending)


@pytest.mark.parametrize(
    ("ending", "is_hardware"),
    [
        (Ending("hung", "no progress for 1 min"), True),
        (Ending.exited(-signal.SIGABRT), True),
        (Ending.raised("AcceleratorError: CUDA error: unspecified launch failure"), True),
        (
            Ending.raised("DistBackendError: remote process exited"),
            True,
        ),
        (Ending.raised("RuntimeError: Connection closed by peer [10.0.0.2]:4711"), True),
        (Ending.raised("DistBackendError: NCCL error: invalid usage"), False),
        (Ending.raised("RuntimeError: the compiler's subprocess died"), False),
        (Ending.exited(-signal.SIGKILL), False),
        (Ending.exited(1), False),
        (Ending("stopped", "because another part of the job had ended"), False),
    ],
)
@pytest.mark.parametrize("host", ["n1", "crashed-spare-1"])
def test_which_endings_point_to_hardware(host, ending, is_hardware):
    assert rank(host, ending).points_to_hardware is is_hardware


def test_the_first_rank_to_fail_is_not_one_that_was_stopped():
    finished = Rank("n0", Part("n0"), None, Ending("returned"))
    ranks = [rank("n1", Ending("stopped"), 1), rank("n2", Ending.exited(1), 9)]
    assert first_to_fail([finished, *ranks, rank("n3", Ending.exited(1), 8)]).host == "n3"
    assert first_to_fail([finished]) is None
