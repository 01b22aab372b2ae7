"""Keeps other people's Slurm jobs off the servers that are not fit for them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from pytest_burnin.campaign.handover_blockers import is_deliverable
from pytest_burnin.launch.slurm_state import ask, nodes_of
from pytest_burnin.ledger.campaign import Campaign
from pytest_burnin.ledger.holds import cohort_of
from pytest_burnin.ledger.state import Standing
from pytest_burnin.reports.campaign_text import listed
from pytest_burnin.spec.host_lists import fold

_OURS = "burnin: "
_NO_REASON = ("", "none")


def drain_and_resume(campaign: Campaign, runs_through_slurm: bool) -> Iterator[str]:
    """Says what it did. A node that somebody else has drained or downed is left as it is."""
    nodes, changes = nodes_of(None), defaultdict(list)
    held = {s.host for hold in campaign.open_holds for s in cohort_of(campaign, hold.labels[0])}
    for host, server in campaign.servers.items():
        node = nodes.get(host)
        if not node or not (node.reason in _NO_REASON or node.reason.startswith(_OURS)):
            continue
        why = _why_unfit(server, host in held, runs_through_slurm)
        if why != (node.reason.removeprefix(_OURS) if node.reason.startswith(_OURS) else None):
            changes[why].append(host)
    for why, hosts in changes.items():
        state = ["state=drain", f"reason={_OURS}{why}"] if why else ["state=resume"]
        ask("scontrol", "update", f"nodename={fold(hosts)}", *state)
        yield f"Slurm: drained {listed(hosts)}, {why}" if why else f"Slurm: resumed {listed(hosts)}"


def _why_unfit(server: Standing, is_held: bool, runs_through_slurm: bool) -> str | None:
    if runs_through_slurm and (server.is_in_play or server.run):
        return None  # a drained node would not take the burn-in's own jobs
    if not server.is_in_play:
        return "retired" if server.retired else f"in repair, ticket {server.tickets[0]}"
    return "not accepted yet" if is_held or not is_deliverable(server) else None
