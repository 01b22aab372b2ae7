"""What a server logged while no run watched it, whatever its wall clock did."""

import json
import os
from dataclasses import asdict

import pytest
from hardware import Hardware, journal_of, xid

from pytest_burnin.agent import after_loss
from pytest_burnin.diagnosis.telemetry.idle_events import REBOOTED, Mark, charges_since
from pytest_burnin.probes import host
from pytest_burnin.probes.privileged import KERNEL_JOURNAL

NOW, AT = 1_800_000_000, 5000.0  # of the mark: by the wall clock, and since its boot
DAY = 86400
BEGAN, ENDED = "Linux version 6.8.0", "systemd-shutdown[1]: Syncing filesystems and block devices."
BUS_ERROR = "pcieport 0000:17:01.0: PCIe Bus Error: severity=Uncorrected (Fatal)"


@pytest.fixture
def server(tmp_path, monkeypatch):
    hardware = Hardware(tmp_path)
    monkeypatch.setattr(host, "ROOT", hardware.root)
    monkeypatch.setenv("PATH", f"{hardware.tools}:{os.environ['PATH']}")
    return hardware


def boot(*entries, ends=True):
    return [(0, BEGAN, NOW - AT), *entries, *[(9 * AT, ENDED, NOW + DAY)] * ends]


def look_back(in_boot="now", uptime=AT, **more):
    mark = Mark("a-1", 0, NOW, **more)
    mark.uptime = uptime
    testimony = after_loss.look_back(asdict(mark) | {"uptime": uptime}, in_boot, [])
    alarms = charges_since(mark, testimony, [], {}, {"xid.events", "pcie.uncorrected"})
    return [(each.severity, each.signature) for each in alarms], testimony["gap"]


def test_a_clock_that_steps_back_hides_no_xid(server):
    server.journal({"a1": boot((AT + 1, xid(0, 79), NOW - DAY))})
    assert look_back() == ([("fail", "xid.79")], "")


def test_a_clock_that_steps_back_hides_no_orderly_shutdown(server):
    server.journal({"a1": boot((AT + 1, ENDED, NOW - DAY), ends=False)})
    assert look_back() == ([], "")


@pytest.mark.parametrize("words", ["rebooting", "rebooting with kexec", "powering down"])
def test_a_journal_on_its_own_disk_shows_an_orderly_shutdown_too(server, words):
    """It is closed to be unmounted, before systemd-shutdown writes to the kernel log."""
    entry = (AT + 1, f"System is {words}.")
    assert f"MESSAGE_ID={json.loads(journal_of({'a1': [entry]}))['MESSAGE_ID']}" in (
        KERNEL_JOURNAL.arguments
    )
    server.journal({"a1": boot(entry, ends=False)})
    assert look_back() == ([], "")


def test_what_came_before_the_mark_is_not_charged_for_a_clock_that_was_ahead(server):
    server.journal({"a1": boot((AT - 1, xid(0, 79), NOW + DAY))})
    assert look_back() == ([], "")


@pytest.mark.parametrize(
    ("between", "found"),
    [
        (boot(), []),
        (boot((30, xid(0, 79))), [("fail", "xid.79")]),
        (boot((30, BUS_ERROR)), []),
        (boot((DAY, BUS_ERROR)), [("fail", "pcie.uncorrected")]),
        (boot(ends=False), [("fail", REBOOTED)]),
    ],
)
def test_every_boot_since_the_mark_is_read(server, between, found):
    older = boot((30, xid(0, 48)), ends=False)
    server.journal({"old": older, "a1": boot(), "b": between, "c": boot(), "now": [(0, BEGAN)]})
    assert look_back() == (found, "")


@pytest.mark.parametrize(
    ("boots", "found", "gap"),
    [
        ({"c": boot()}, [("error", REBOOTED)], "no longer has the boot"),
        ({"now": [(0, BEGAN)], "a1": boot()}, [("error", REBOOTED)], "out of order"),
        ({"a1": boot()[1:]}, [], "only the end"),
        ({"a1": boot(), "b": boot((7, "Missed 5 kernel messages"))}, [], "missed"),
        (None, [("error", REBOOTED)], "no journal"),
    ],
)
def test_time_that_the_journal_does_not_show_is_a_gap(server, boots, found, gap):
    server.journal(boots)
    alarms, why = look_back()
    assert alarms == found and gap in why
    assert look_back(may_have_rebooted=True) == ([], why)


def test_a_mark_of_the_first_version_neither_hides_an_xid_nor_condemns_for_it(server):
    server.journal({"a1": boot()})
    assert look_back(uptime=None) == ([], "its last run left no place in the journal")
    server.journal({"a1": boot((AT, xid(0, 79), NOW - DAY))})
    assert look_back(uptime=None)[0] == [("error", "xid.79")]


@pytest.mark.parametrize("in_boot", ["a-1", "now"])
def test_the_journal_shows_what_the_ring_has_overwritten(server, in_boot):
    server.records(*["overwritten"] * 7)
    server.kmsg.write_text(server.records("chatter"))
    entries = [(0, BEGAN), (AT + 1, xid(0, 79)), (AT + 2, "chatter")]
    earlier, key = {"a1": boot()}, in_boot.replace("-", "")
    server.journal(earlier | {key: entries})
    assert look_back(in_boot) == ([("fail", "xid.79")], "")
    server.journal(earlier | {key: entries[:1]})  # it has stopped
    assert "the kernel has overwritten" in look_back(in_boot)[1]
