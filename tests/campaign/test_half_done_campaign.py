"""A campaign that the first release left half done goes on to its hand-over."""

import json
import sqlite3
import tarfile
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
from campaigns import SIGNED, Driven

from pytest_burnin.ledger.blame import open_tickets
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.ledger.recovery import recover
from pytest_burnin.ledger.report import load
from pytest_burnin.results.faults import Finding
from pytest_burnin.results.journal import FORMAT, read_journal, reading
from pytest_burnin.results.parts import Part
from pytest_burnin.spec.errors import SpecError

KEPT = Path(__file__).parents[1] / "ledgers" / "half-done-ed38dc0.tar.xz"


def unpack(folder):
    """As if it had been made in `folder`, which its journals name. Returns its runs' folders."""
    with tarfile.open(KEPT) as archive:
        for entry in archive:
            content = archive.extractfile(entry).read()
            if entry.name.endswith(".jsonl"):
                content = content.replace(b"/srv/campaign", bytes(folder))
            (folder / entry.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / entry.name).write_bytes(content)
    return sorted(folder.glob("burnin-results/*"))


def format_of(run):
    return json.loads((run / "journal.jsonl").read_bytes().partition(b"\n")[0])["format"]


def test_it_is_repaired_released_run_and_handed_over(machine):
    whole, killed = unpack(machine.path)
    burnin = Driven(machine)
    left = burnin.campaign
    assert [run.id for run in left.open_runs] == [2] and len(left.open_holds) == 1
    assert {ticket.host for ticket in left.open_tickets} == {"a1", "a2"}

    recover(Ledger(burnin.path))  # only the killed run's journal knows of b1's fault
    assert ("server", "b1 GPU 3") in burnin.tickets
    burnin("repair", "done", "a[1-2],b1", "--action=reseat", *SIGNED)
    burnin("hold", "release", "1", *SIGNED)
    burnin("run", "hall.yaml")
    assert burnin.stages == {"ready": "a[1-2],b[1-2]"} and burnin.campaign.gates == left.gates
    assert (format_of(whole), format_of(killed), read_journal(killed).attempt) == (1, FORMAT, 2)

    burnin("gates", "amend", whole / "profile.yaml", "--accept-length", *SIGNED)
    burnin("handover", "--out=handover")
    facts = json.loads((machine.path / "handover" / "acceptance.json").read_text())
    assert facts["delivered"] == ["a1", "a2", "b1", "b2"]
    repairs = (machine.path / "handover" / "repairs.csv").read_text()
    assert all(str(ticket.part) in repairs for ticket in left.open_tickets)


def test_an_open_ticket_is_the_same_when_its_part_fails_again(tmp_path):
    unpack(tmp_path)
    ledger = Ledger(tmp_path / "ledger.db")
    report = load(ledger, 2)
    known = {"module": 3, "serial": "1659924282760", "pci": "0000:5d:00.0"}
    gpu = Part.device("a2", {"kind": "gpu", "index": 3, **known})
    again = replace(report.results[0], findings=[Finding("fail", "xid.79", "it is lost", [gpu])])
    open_tickets(ledger, ledger.campaign.runs[1], replace(report, results=[again]))

    tickets = Ledger(ledger.path).campaign.tickets
    [ticket] = (each for each in tickets.values() if each.host == "a2")
    assert len(tickets) == 2 and {"pcie.width", "xid.79"} <= set(ticket.signatures)
    assert ticket.part.stored() == gpu.stored()


def test_a_ledger_keeps_its_format_until_it_is_added_to(tmp_path):
    unpack(tmp_path)
    before = (path := tmp_path / "ledger.db").read_bytes()
    load(ledger := Ledger(path), 1)
    assert path.read_bytes() == before
    recover(ledger)
    assert ledger.file.ask("PRAGMA user_version") == [(2,)]


def test_a_journal_of_a_later_format_is_refused_by_its_number(tmp_path):
    whole, _ = unpack(tmp_path)
    journal = whole / "journal.jsonl"
    journal.write_bytes(journal.read_bytes().replace(b'"format": 1', b'"format": 99', 1))
    refusal = f"has format 99, and this version reads up to {FORMAT}; upgrade pytest-burnin"
    with pytest.raises(SpecError, match=refusal) as raised, reading(whole, SpecError):
        read_journal(whole)
    assert "damaged" not in str(raised.value)


def test_it_holds_no_path_of_its_maker(tmp_path):
    unpack(tmp_path)
    rows = sqlite3.connect(tmp_path / "ledger.db").execute("SELECT body FROM reports")
    with tarfile.open(KEPT) as archive:
        files = [archive.extractfile(entry).read() for entry in archive]
    text = b"".join([*files, *(zlib.decompress(body) for (body,) in rows)])
    assert not [top for top in (b"/tmp/", b"/home/", b"/root/", b"/work/") if top in text]
