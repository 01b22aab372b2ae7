"""What a ticket knows of its part comes from records, whichever format stored them."""

import shutil
from pathlib import Path

import on_paper
import pytest

from pytest_burnin.ledger import record_run
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.reports.work_order import WorkOrders
from pytest_burnin.results import format1
from pytest_burnin.results.faults import Finding
from pytest_burnin.results.parts import Part
from pytest_burnin.results.records import Reading

KEPT = Path(__file__).parents[1] / "ledgers" / "format-1.db"


@pytest.fixture
def ledger(tmp_path):
    return Ledger(shutil.copy(KEPT, tmp_path / "ledger.db"))


def unit_after(ledger, values):
    """Of the ticket for what a gate of c1's finds."""
    profile, number = ledger.campaign.profile, on_paper.start(ledger, "l10", ["c1"])
    result = on_paper.judged(profile, "host.device_faults", "c1", values)
    report = on_paper.report_of(profile, "l10", "c1", [result])
    record_run.record_reports(ledger, number, [report], {})
    reopened = Ledger(ledger.path)
    [ticket] = (each for each in reopened.campaign.open_tickets if each.host == "c1")
    return WorkOrders(reopened).of(ticket).unit[1:]


def test_a_psu_is_named_whatever_the_sentence_says(ledger):
    lost = Finding("fail", "rack.supplies", "it went dark", fru="Bay 5")
    assert unit_after(ledger, {"c1": Reading.of([lost])}) == ("power supply", "Bay 5")


def test_a_drive_that_a_site_names_in_its_own_words_is_a_drive(ledger):
    worn = Reading.of([Finding("fail", "site.wear", "it is worn")])
    assert unit_after(ledger, {"c1 drive nvme0": worn}) == ("drive", "drive nvme0")


def test_a_psu_and_a_port_of_format_1_are_still_named(ledger):
    psu, cable = (WorkOrders(ledger).of(ledger.campaign.tickets[number]) for number in (5, 7))
    assert psu.unit.name == "power supply"
    assert f"power supply {psu.unit.detail} was lost" in " ".join(
        failure.message for failure in psu.ticket.failures
    )
    assert cable.ticket.part.stored() == Part.at("b3", "port", cable.location["port"]).stored()


def test_an_error_of_format_1_has_its_signature(ledger):
    why = "server.unreachable: c1: ssh: no route"
    run = on_paper.start(ledger, "l10", ["c1"])
    ledger.add("settled", run=run, reports=[], traits=[], errors=[{"why": why, "hosts": ["c1"]}])
    server = ledger.campaign.servers["c1"]
    assert (server.error_signature, server.error) == ("server.unreachable", why)


@pytest.mark.parametrize(("reason", "itself"), [("skipped: no load ran", True), ("too few", False)])
def test_a_result_of_format_1_says_whether_it_skipped_itself(reason, itself):
    assert format1.result({"reason": reason, "findings": []})["skipped_itself"] is itself
    stored = {"reason": reason, "findings": [], "skipped_itself": not itself}
    assert format1.result(stored)["skipped_itself"] is not itself
