"""What the whole level did to each server's error counters and kernel log. Always judged last."""

import pytest

from pytest_burnin import Gate, Rack
from pytest_burnin.checks.counters.group_counters import NVLINKS, THE_REST, GroupCounters


@pytest.fixture(scope="module")
def counters(rack: Rack) -> GroupCounters:
    return GroupCounters(rack)


@pytest.mark.gate("rack.nvlink_faults")
def test_nvlinks_held(counters: GroupCounters, gate: Gate) -> None:
    """No NVLink went down, retrained or had an uncorrected error, and no NVSwitch logged one."""
    counters.check(gate, NVLINKS)


@pytest.mark.gate("rack.counters")
def test_counters_stayed_clean(counters: GroupCounters, gate: Gate) -> None:
    """Xids, ECC, slowdowns, PCIe and machine checks, against the limits that they have at L10."""
    counters.check(gate, THE_REST)
