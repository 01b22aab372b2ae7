"""What happened on the way: runs, repairs, and all that a person decided."""

from __future__ import annotations

from typing import Any

from pytest_burnin.ledger.campaign import Campaign
from pytest_burnin.ledger.state import Amendment, Decision, Hold, RunRecord, Ticket
from pytest_burnin.results.clock import timestamp


def history_of(campaign: Campaign) -> dict[str, list[dict[str, Any]]]:
    return {
        "amendments": list(map(_amendment, campaign.amendments)),
        "repairs": list(map(_ticket, campaign.tickets.values())),
        "voids": _voids(campaign),
        "flags": [flag._asdict() | {"time": timestamp(flag.time)} for flag in campaign.flags],
        "holds": list(map(_hold, campaign.holds.values())),
        "notes": [
            {"time": timestamp(time), "kind": kind, "servers": hosts, "text": text, "by": by}
            for time, kind, hosts, text, by in campaign.notes
        ],
        "runs": list(map(_run, campaign.runs.values())),
    }


def _decision(decision: Decision) -> dict[str, Any]:
    return {"time": timestamp(decision.time), "by": decision.by, "reason": decision.reason}


def _amendment(amendment: Amendment) -> dict[str, Any]:
    return _decision(amendment.decision) | {
        "hash": amendment.gates,
        "differences": amendment.differences,
        "accepts_length": amendment.accepts_length,
        "stages": amendment.changed,
    }


def _ticket(ticket: Ticket) -> dict[str, Any]:
    closing = ticket.closing
    closed = closing and {
        "how": closing.how,
        "action": closing.action,
        **_decision(closing.decision),
    }
    return {
        "ticket": ticket.id,
        "kind": ticket.kind,
        "server": ticket.host,
        "part": ticket.part.label,
        "serials": ticket.serials,
        "level": ticket.level,
        "opened": timestamp(ticket.opened),
        "signatures": ticket.signatures,
        "message": ticket.failures[0].message,
        "closed": closed,
    }


def _voids(campaign: Campaign) -> list[dict[str, Any]]:
    """One for each decision, which may cover a whole hall."""
    decided: dict[Decision, list[Ticket]] = {}
    for ticket in campaign.tickets.values():
        if ticket.closing and ticket.closing.how == "void":
            decided.setdefault(ticket.closing.decision, []).append(ticket)
    return [
        _decision(decision)
        | {
            "tickets": [ticket.id for ticket in tickets],
            "servers": sorted({h for t in tickets for h in ([t.host] if t.host else t.behind)}),
            "signatures": sorted({each for ticket in tickets for each in ticket.signatures}),
        }
        for decision, tickets in sorted(decided.items())
    ]


def _hold(hold: Hold) -> dict[str, Any]:
    return {
        "hold": hold.id,
        "attribute": hold.attribute,
        "value": hold.value,
        "opened": timestamp(hold.opened),
        "explanation": hold.explanation,
        "failed": hold.failed,
        "repeated": sorted(hold.cleared),
        "released": hold.released and _decision(hold.released),
    }


def _run(run: RunRecord) -> dict[str, Any]:
    return {
        "run": run.id,
        "level": run.level,
        "purpose": run.purpose,
        "hold": run.hold,
        "servers": len(run.servers),
        "started": timestamp(run.started),
        "ended": run.ended and timestamp(run.ended),
        "stopped": run.stopped,
        "hash": run.gates,
    }
