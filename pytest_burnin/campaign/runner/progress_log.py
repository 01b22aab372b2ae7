"""What has happened in a campaign since the last look, in lines."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from pytest_burnin.ledger.campaign import Campaign
from pytest_burnin.ledger.state import RunRecord, Ticket
from pytest_burnin.reports.campaign_text import listed
from pytest_burnin.results.numbers import at_most, duration

_MOST_AT_ONCE = 10
_first = partial(at_most, _MOST_AT_ONCE, hint=" like that")


class ProgressLog:
    def __init__(self, campaign: Campaign) -> None:
        self.runs: set[int] = set()  # that were going on at any time since
        self._event = 0
        self._ends = {run.id: run.ended for run in campaign.runs.values() if run.ended}
        self._told = _counts(campaign)

    def since_the_last_look(self, campaign: Campaign) -> Iterator[str]:
        if self._event == campaign.event:
            return
        (tickets, holds, flags, notes), self._told = self._told, _counts(campaign)
        self._event = campaign.event
        yield from _first(
            [
                f"Ticket {each.id}, {_part(campaign, each)}: {', '.join(each.signatures[:3])}"
                for each in list(campaign.tickets.values())[tickets:]
            ]
        )
        yield from _first([f"Flag: {flag.message}" for flag in campaign.flags[flags:]])
        for hold in list(campaign.holds.values())[holds:]:
            yield f"HOLD {hold.id}: {hold.explanation}"
        yield from _first(
            [
                f"{listed(note.hosts)}: {'back to L10, as ' * (note.kind == 'changed')}{note.text}"
                for note in campaign.notes[notes:]
                if note.kind in ("changed", "doubted")
            ]
        )
        yield from _first(
            [n.text.capitalize() for n in campaign.notes[notes:] if n.kind == "restored"]
        )
        yield from (f"PAUSED: {n.text}" for n in campaign.notes[notes:] if n.kind == "stopped")
        for run in campaign.runs.values():
            if run.ended is None or run.ended != self._ends.get(run.id):
                self.runs.add(run.id)
            if run.ended and run.ended != self._ends.get(run.id):
                self._ends[run.id] = run.ended
                yield _about_the_end_of(campaign, run)


def _part(campaign: Campaign, ticket: Ticket) -> str:
    """A run calls a rack by a name that is fit for a folder."""
    rack = ticket.kind in ("rack", "power") and campaign.servers[ticket.among[0]].rack
    return f"rack {rack}" if rack and ticket.level == "l11" else ticket.part.label


def _counts(campaign: Campaign) -> tuple[int, int, int, int]:
    return len(campaign.tickets), len(campaign.holds), len(campaign.flags), len(campaign.notes)


def _about_the_end_of(campaign: Campaign, run: RunRecord) -> str:
    results: dict[str, list[str]] = defaultdict(list)
    for server in map(campaign.servers.__getitem__, run.servers):
        its = [r for id, r in server.reports.items() if campaign.reports[id].run == run.id]
        result = its[-1] if its else "not counted"
        is_parked = result == "incomplete" and server.parked_by
        results["parked" if is_parked else result].append(server.host)
    said = "; ".join(f"{result}: {listed(hosts)}" for result, hosts in sorted(results.items()))
    how = f"was stopped ({run.stopped})" if run.stopped else "ended"
    taken = duration((run.ended or run.started) - run.started)
    return f"Run {run.id} of {run.level.upper()} {how} after {taken}. {said}"
