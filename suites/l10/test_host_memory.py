"""The host's memory holds the same patterns as the GPUs'."""

import pytest

from pytest_burnin import Gate, Gpus
from pytest_burnin.checks.memory.host_memory import HostMemoryTest


@pytest.mark.gate("host.memory_errors")
def test_host_patterns_read_back(gpus: Gpus, gate: Gate) -> None:
    """Addresses, moving inversions, walking bits and random data read back on each NUMA node."""
    memory = HostMemoryTest(gpus)
    gate.record("bytes_covered", memory.bytes_covered, "bytes")
    gate.check(memory.wrong_words)
