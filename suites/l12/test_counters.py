"""What the whole level did to the error counters and the kernel logs. Always judged last."""

import pytest

from pytest_burnin import Cluster, Gate
from pytest_burnin.plugin.group_counters import NVLINKS, THE_REST, GroupCounters


@pytest.mark.gate("cluster.counters")
def test_counters_stayed_clean(cluster: Cluster, gate: Gate) -> None:
    """Xids, ECC, NVLinks, PCIe and machine checks, against the limits that they have at L10."""
    GroupCounters(cluster).check(gate, (*NVLINKS, *THE_REST))
