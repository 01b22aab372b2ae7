"""What the whole level did to the error counters and the kernel logs. Always judged last."""

import pytest

from pytest_burnin import Cluster, Gate
from pytest_burnin.checks.counters.group_counters import NVLINKS, THE_REST, GroupCounters
from pytest_burnin.checks.network.link_counters import EastWestClosing
from pytest_burnin.checks.network.link_gates import check_links, listing_links


@pytest.mark.gate("cluster.counters")
def test_counters_stayed_clean(cluster: Cluster, gate: Gate) -> None:
    """Xids, ECC, NVLinks, PCIe and machine checks, against the limits that they have at L10."""
    GroupCounters(cluster).check(gate, (*NVLINKS, *THE_REST))


@pytest.fixture(scope="module")
def links(cluster: Cluster) -> EastWestClosing:
    closing = EastWestClosing(cluster)
    if not closing.has_a_baseline:
        pytest.skip("test_links.py did not read the links' counters at the start")
    return closing


@pytest.mark.gate("links.port_errors")
def test_ports_stayed_up(links: EastWestClosing, gate: Gate) -> None:
    """No compute port flapped, retrained or lost speed."""
    with listing_links(links, gate):
        check_links(links, gate, links.port_errors())


@pytest.mark.gate("links.switch_errors")
def test_switch_ports_stayed_up(links: EastWestClosing, gate: Gate) -> None:
    """No port of an InfiniBand switch flapped, retrained or lost its link."""
    with listing_links(links, gate):
        check_links(links, gate, links.switch_errors())


@pytest.mark.gate("links.error_rate")
def test_links_had_few_errors(links: EastWestClosing, gate: Gate) -> None:
    """Symbol, receive and CRC errors, at the servers' ports and the switches'."""
    with listing_links(links, gate):
        check_links(links, gate, links.error_rate(gate.limit.max))


@pytest.mark.gate("links.switch_traffic")
def test_switch_links_carried_traffic(links: EastWestClosing, gate: Gate) -> None:
    """A link that carried nothing had no chance to show errors, so it is not proven."""
    with listing_links(links, gate):
        check_links(links, gate, links.switch_traffic(gate.limit.min))
