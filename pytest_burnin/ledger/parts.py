"""Follows each server's parts from run to run, and each serial number from server to server."""

from __future__ import annotations

import json
import time
from dataclasses import replace
from typing import NamedTuple

from pytest_burnin.diagnosis.hardware.as_built import Makeup, changes, serials_in
from pytest_burnin.diagnosis.telemetry.idle_events import Mark
from pytest_burnin.ledger.book import Ledger, to_json
from pytest_burnin.ledger.state import RunRecord


class Sighting(NamedTuple):
    host: str
    slot: str
    time: float


def sightings_of(ledger: Ledger, serial: str) -> list[Sighting]:
    """Each place that the serial was found in, the earliest first."""
    asked = "SELECT server, slot, time FROM sightings WHERE serial = ? ORDER BY id"
    return [Sighting(*row) for row in ledger.file.ask(asked, serial)]


def _last(ledger: Ledger, host: str) -> tuple[int, Mark] | None:
    asked = "SELECT since, body FROM marks WHERE server = ? ORDER BY id DESC LIMIT 1"
    rows = ledger.file.ask(asked, host)
    with ledger.file.decoding():
        return (rows[0][0], Mark(**json.loads(rows[0][1]))) if rows else None


def last_seen(ledger: Ledger, host: str) -> Mark | None:
    """The server's parts and firmware, and when they were read."""
    return last[1] if (last := _last(ledger, host)) else None


def unseen_since_its_repair(ledger: Ledger, host: str) -> set[str]:
    """Why there are times for which nobody has read its kernel log."""
    asked = "SELECT body FROM marks WHERE server = ? AND since > ?"
    rows = ledger.file.ask(asked, host, ledger.campaign.servers[host].repaired_from)
    with ledger.file.decoding():
        return {why for (body,) in rows for why in json.loads(body).get("unseen", ())}


def mark_for_a_run(ledger: Ledger, host: str) -> Mark | None:
    """What the next run looks back to. None if the server has been repaired since."""
    server = ledger.campaign.servers[host]
    if not (last := _last(ledger, host)):
        return None
    since, mark = last
    if since < server.repaired_from:
        return None
    excused = mark.may_have_rebooted or since < server.may_reboot_from
    voided = [signature for signature, event in server.voided if since < event]
    makeup = mark.makeup if server.passes else {}
    return replace(mark, may_have_rebooted=excused, voided=voided, makeup=makeup, unseen=[])


def record_mark(ledger: Ledger, run: RunRecord, host: str, mark: Mark) -> Makeup:
    """Sends the server back to L10 if it has changed. Returns all that is known of its parts."""
    server = ledger.campaign.servers[host]
    since, before = _last(ledger, host) or (0, Mark())
    if (changed := changes(before.makeup, mark.makeup)) and server.reports:
        # A resumed run took its earlier checks on the parts that were there then.
        seen_by = run.id if run.level == "l10" and since != run.began else None
        ledger.add("changed", hosts=[host], what="; ".join(changed), seen_by=seen_by)
    _follow_serials(ledger, run, host, before.makeup, mark.makeup)
    is_repaired = since < server.repaired_from < run.began
    if is_repaired:
        _flag_what_was_not_replaced(ledger, host, mark.makeup)
    # What only L11 reads may have been changed along with the rest.
    makeup = mark.makeup if changed or is_repaired else before.makeup | mark.makeup
    corrected = sorted({*before.corrected, *mark.corrected})
    whole = replace(mark, makeup=makeup, ecc=before.ecc | mark.ecc, corrected=corrected)
    if since == run.began and mark.boot != before.boot and not mark.may_have_rebooted:
        # A resumed run does not look back, so the next one must judge that reboot.
        whole.boot, whole.logged_to, whole.uptime = before.boot, before.logged_to, before.uptime
        whole.time = before.time
    ledger.file.insert("marks", host, run.began, to_json(whole))
    return makeup


def _follow_serials(ledger: Ledger, run: RunRecord, host: str, before: Makeup, now: Makeup) -> None:
    campaign, had = ledger.campaign, serials_in(before)
    for serial, slot in serials_in(now).items():
        places = sightings_of(ledger, serial)
        if had.get(serial) == slot or (places and places[-1][:2] == (host, slot)):
            continue
        ledger.file.insert("sightings", serial, host, slot, time.time())
        if not places or (donor := places[-1].host) == host:
            continue
        failed = [t for t in campaign.tickets.values() if serial in t.serials and t.stands]
        said = f"serial {serial} is now {host} {slot}, and was {donor} {places[-1].slot}"
        if failed:
            said += f"; it failed with {failed[-1].signatures[0]}, on ticket {failed[-1].id}"
        ticket = failed[-1].id if failed else None
        ledger.add("flagged", kind="moved", host=host, ticket=ticket, message=said)
        # Seen in the donor since this run began, it is two parts with one number.
        since, theirs = _last(ledger, donor) or (0, Mark())
        had_it = since < run.began and serial in serials_in(theirs.makeup)
        if had_it and campaign.servers[donor].reports:
            ledger.add("changed", hosts=[donor], what=f"serial {serial} is now in {host}")


def _flag_what_was_not_replaced(ledger: Ledger, host: str, now: Makeup) -> None:
    flagged = {flag.ticket for flag in ledger.campaign.flags if flag.kind == "not replaced"}
    for ticket in list(ledger.campaign.tickets.values()):
        closing = ticket.closing
        if ticket.host != host or not closing or ticket.id in flagged:
            continue
        still_there = sorted(serials_in(now).keys() & set(ticket.serials))
        # Of several GPUs on one ticket, one may have been the cause.
        if closing.action in ("replace", "return") and still_there == sorted(ticket.serials) != []:
            said = (
                f"ticket {ticket.id} was closed with '{closing.action}' by {closing.decision.by}, "
                f"and serial {still_there[0]} is still in {host}"
            )
            ledger.add("flagged", kind="not replaced", host=host, ticket=ticket.id, message=said)
