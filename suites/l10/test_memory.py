"""Device memory holds every pattern, and copies at speed."""

import pytest

from pytest_burnin import Burnin, Gate, Gpus
from pytest_burnin.checks.memory import MemoryResults, run_patterns


@pytest.fixture(scope="module")
def memory(gpus: Gpus, burnin: Burnin) -> MemoryResults:
    return run_patterns(gpus, burnin.durations.memory_size)


@pytest.mark.gate("memory.errors")
def test_patterns_read_back(memory: MemoryResults, gate: Gate) -> None:
    """Addresses, moving inversions, walking bits and random data read back, also after a pause."""
    gate.record("bytes_covered", memory.bytes_covered, "bytes")
    gate.record("free_memory_covered", memory.percent_covered, "%")
    gate.check(memory.wrong_words)


@pytest.mark.gate("memory.bandwidth")
def test_copy_bandwidth(memory: MemoryResults, gate: Gate) -> None:
    """A plain copy within the device's memory, counting bytes read and bytes written."""
    gate.check(memory.bandwidth)
