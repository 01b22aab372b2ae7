"""Every east-west link is up, leads where it should, and runs at line rate."""

import pytest

from pytest_burnin import Cluster, Gate
from pytest_burnin.checks.network import LinkSurvey, check_links, listing_links, survey_links


@pytest.fixture(scope="module")
def links(cluster: Cluster) -> LinkSurvey:
    return survey_links(cluster)


@pytest.mark.gate("links.ports")
def test_ports_are_up(links: LinkSurvey, gate: Gate) -> None:
    """Every compute port is up at the rate that was ordered."""
    check_links(links, gate, links.ports())


@pytest.mark.gate("links.switch_links")
def test_switch_links_are_whole(links: LinkSurvey, gate: Gate) -> None:
    """Links between InfiniBand switches have their width and speed, and no uplink is missing."""
    check_links(links, gate, links.switch_links())


@pytest.mark.gate("links.cabling")
def test_cables_follow_the_sheet(links: LinkSurvey, gate: Gate) -> None:
    """Swapped rails still run at line rate, so only the sheet can show them."""
    check_links(links, gate, links.cabling())


@pytest.mark.gate("links.throughput")
def test_line_rate(links: LinkSurvey, gate: Gate) -> None:
    """Every compute port is tested both ways. Slow pairs get new partners, to find the port."""
    with listing_links(links, gate):
        check_links(links, gate, links.run_traffic(gate.limit.min))
