"""What the whole level did to each server's error counters and kernel log. Always judged last."""

import pytest

from pytest_burnin import Gate, PerServer, Rack
from pytest_burnin.checks.counters import (
    NVLINK_GATES,
    OTHER_GATES,
    ErrorCounters,
    check_counters,
    read_counters,
)


@pytest.fixture(scope="module")
def counters(rack: Rack) -> PerServer[ErrorCounters]:
    return rack.try_each(lambda server: read_counters(server.gpus))


@pytest.mark.gate("rack.nvlink_faults")
def test_nvlinks_held(rack: Rack, counters: PerServer[ErrorCounters], gate: Gate) -> None:
    """No NVLink went down, retrained or had an uncorrected error, and no NVSwitch logged one."""
    check_counters(rack, gate, counters, NVLINK_GATES)


@pytest.mark.gate("rack.counters")
def test_counters_stayed_clean(rack: Rack, counters: PerServer[ErrorCounters], gate: Gate) -> None:
    """Xids, ECC, slowdowns, PCIe and machine checks, against the limits that they have at L10."""
    check_counters(rack, gate, counters, OTHER_GATES)
