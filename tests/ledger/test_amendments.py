"""What an amendment may lift, and what it may not. The ledger's properties cover the orders."""

import contextlib
from dataclasses import replace

import on_paper
import pytest
from on_paper import WHO

from pytest_burnin.campaign.amending import amend
from pytest_burnin.gates.gate import Gate
from pytest_burnin.ledger import record_run
from pytest_burnin.results.faults import Fault, Finding
from pytest_burnin.results.records import Reading

GPU = "n1 GPU 0"


def profile(**terms):
    return on_paper.profile_with({"load": {"level": "l10", **terms}})


def after_l10(tmp_path, gates, values, faults=()):
    """`values` has one for each server's GPU."""
    hosts = {part.partition(" ")[0]: part for part in values}
    ledger = on_paper.begin(tmp_path / "ledger.db", gates, {h: {"pallet": h[0]} for h in hosts})
    number, reports = on_paper.start(ledger, "l10", hosts), []
    for host, part in hosts.items():
        result = on_paper.judged(gates, "load", host, {part: values[part]}, faults=faults)
        reports.append(on_paper.report_of(gates, "l10", host, [result]))
    record_run.record_reports(ledger, number, reports, {})
    on_paper.end(ledger, number)
    return ledger


@pytest.mark.parametrize("terms", [{"min": 10}, {"waived": "not wanted"}])
def test_a_crash_stays_when_the_same_gpus_miss_is_lifted(tmp_path, terms):
    crash = Finding("fail", "xid.79", "it fell off the bus", [GPU])
    ledger = after_l10(tmp_path, profile(min=70), {GPU: 60}, [crash])
    assert ledger.campaign.tickets[1].signatures == ["load", "xid.79"]
    assert not amend(ledger, profile(**terms), False, **WHO).changed
    assert [ticket.signatures for ticket in ledger.campaign.open_tickets] == [["xid.79"]]


def test_a_count_of_events_is_lifted_with_their_own_signatures(tmp_path):
    events = Reading.of([Finding("fail", "xid.63", "a row was remapped")])
    ledger = after_l10(tmp_path, profile(max=0), {GPU: events})
    assert amend(ledger, profile(max=1), False, **WHO).changed == {"n1": ["repair", "l11"]}


def test_what_could_not_be_read_never_becomes_a_failure(tmp_path):
    unread = Reading.of([Finding("error", "firmware.unread", name) for name in ("BIOS", "BMC")])
    ledger = after_l10(tmp_path, profile(max=0), {GPU: unread})
    assert not amend(ledger, profile(max=1), False, **WHO).changed
    assert not ledger.campaign.tickets


def test_confirming_a_provisional_limit_fails_its_misses_and_can_open_a_hold(tmp_path):
    values = {f"{pallet}{n} GPU 0": 100 for pallet in "abcd" for n in range(8)}
    values |= {f"a{n} GPU 0": 60 for n in range(6)}
    ledger = after_l10(tmp_path, profile(min=70, provisional=["min"]), values)
    assert not ledger.campaign.tickets
    moved = amend(ledger, profile(min=70), False, **WHO).changed
    assert moved == {f"a{n}": ["l10", "repair"] for n in range(6)}
    assert [hold.labels for hold in ledger.campaign.open_holds] == [[("pallet", "a")]]


@pytest.mark.parametrize(
    ("before", "after", "stage"),
    [(50, 70, "l10"), (50, 55, "l11"), (95, 70, "repair"), (95, 55, "l11")],
)
def test_one_bad_pair_is_not_hidden_by_its_gpus_medians(tmp_path, before, after, stage):
    gates, gpus = profile(min=before), [f"GPU {n}" for n in range(4)]
    speeds = {(a, b): 90 if gpus[0] in (a, b) else 100 for a in gpus for b in gpus if a != b}
    gate = Gate("load", gates.gates["load"], "n1", lambda _: None)
    with contextlib.suppress(Fault):
        gate.check_pairs(speeds | {(gpus[0], gpus[1]): 60})
    result = on_paper.judged(gates, "load", "n1", {"n1": 100}, faults=gate.conclude())
    result = replace(result, measurements=gate.measurements)
    ledger = on_paper.begin(tmp_path / "ledger.db", gates, {"n1": {}})
    report = on_paper.report_of(gates, "l10", "n1", [result])
    record_run.record_reports(ledger, on_paper.start(ledger, "l10", ["n1"]), [report], {})
    amend(ledger, profile(min=after), False, **WHO)
    assert ledger.campaign.servers["n1"].stage == stage


def test_a_part_that_is_built_for_less_keeps_its_own_floor(tmp_path):
    values = {GPU: Reading(14, floor=10.5), "n2 GPU 0": 49}
    ledger = after_l10(tmp_path, profile(min=48), values)
    assert amend(ledger, profile(min=50), False, **WHO).changed == {"n2": ["l11", "repair"]}
