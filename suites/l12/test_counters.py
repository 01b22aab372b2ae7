"""What the whole level did to the error counters and the kernel logs. Always judged last."""

import pytest

from pytest_burnin import Cluster, Gate
from pytest_burnin.checks.counters import NVLINK_GATES, OTHER_GATES, check_counters, read_counters
from pytest_burnin.checks.network import (
    LinkCounters,
    check_links,
    listing_links,
    read_link_counters,
)


@pytest.mark.gate("cluster.counters")
def test_counters_stayed_clean(cluster: Cluster, gate: Gate) -> None:
    """Xids, ECC, NVLinks, PCIe and machine checks, against the limits that they have at L10."""
    counters = cluster.try_each(lambda server: read_counters(server.gpus))
    check_counters(cluster, gate, counters, (*NVLINK_GATES, *OTHER_GATES))


@pytest.fixture(scope="module")
def links(cluster: Cluster) -> LinkCounters:
    if not (counters := read_link_counters(cluster)):
        pytest.skip("test_links.py did not read the links' counters at the start")
    return counters


@pytest.mark.gate("links.port_errors")
def test_ports_stayed_up(links: LinkCounters, gate: Gate) -> None:
    """No compute port flapped, retrained or lost speed."""
    with listing_links(links, gate):
        check_links(links, gate, links.port_errors())


@pytest.mark.gate("links.switch_errors")
def test_switch_ports_stayed_up(links: LinkCounters, gate: Gate) -> None:
    """No port of an InfiniBand switch flapped, retrained or lost its link."""
    with listing_links(links, gate):
        check_links(links, gate, links.switch_errors())


@pytest.mark.gate("links.error_rate")
def test_links_had_few_errors(links: LinkCounters, gate: Gate) -> None:
    """Symbol, receive and CRC errors, at the servers' ports and the switches'."""
    with listing_links(links, gate):
        check_links(links, gate, links.error_rate(gate.limit.max))


@pytest.mark.gate("links.switch_traffic")
def test_switch_links_carried_traffic(links: LinkCounters, gate: Gate) -> None:
    """A link that carried nothing had no chance to show errors, so it is not proven."""
    with listing_links(links, gate):
        check_links(links, gate, links.switch_traffic(gate.limit.min))
