"""The host's memory holds the same patterns as the GPUs'."""

import pytest

from pytest_burnin import Burnin, Gate, Gpus
from pytest_burnin.checks.memory import run_host_patterns


@pytest.mark.gate("host.memory_errors")
def test_host_patterns_read_back(gpus: Gpus, burnin: Burnin, gate: Gate) -> None:
    """Addresses, moving inversions, walking bits and random data read back on each NUMA node."""
    memory = run_host_patterns(gpus, burnin.durations.host_memory_size)
    gate.record("bytes_covered", memory.bytes_covered, "bytes")
    gate.check(memory.wrong_words)
