"""The floor map: servers in groups that share an attribute's value."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from pytest_burnin.ledger.campaign import Campaign
from pytest_burnin.ledger.state import STAGES, Standing
from pytest_burnin.reports.work_order import natural_order, position_of

RACK, STAGE = "rack", "stage"


class Cell(NamedTuple):
    host: str
    stage: str
    position: str
    trouble: str  # why it needs a look, beyond its stage
    is_running: bool


class Group(NamedTuple):
    value: str  # empty for the servers that have none
    cells: list[Cell]
    in_repair: int
    is_held: bool


def groupings(campaign: Campaign) -> list[str]:
    """The inventory's attributes, and then what was read from the hardware."""
    delivered: set[str] = set()
    read: set[str] = set()
    for server in campaign.servers.values():
        delivered.update(server.attributes)
        read.update(server.traits)
    return list(dict.fromkeys([RACK, *sorted(delivered), *sorted(read), STAGE]))


def trouble_of(campaign: Campaign, server: Standing, overdue: Container[str]) -> str:
    if campaign.is_stuck(server):
        return "stuck"
    if server.host in overdue:
        return "overdue"
    return "parked" if server.parked_by and server.is_in_play else ""


def groups_by(campaign: Campaign, attribute: str, overdue: Container[str]) -> list[Group]:
    """Racks as one walks the hall. Any other groups have the held and the worst first."""
    cells: dict[str, list[Cell]] = defaultdict(list)
    for host, server in campaign.servers.items():
        otherwise = server.stage if attribute == STAGE else ""
        value = server.attributes.get(attribute) or server.traits.get(attribute, otherwise)
        trouble = trouble_of(campaign, server, overdue)
        position = position_of(server.attributes) if attribute == RACK else ""
        cells[value].append(Cell(host, server.stage, position, trouble, server.run is not None))
    held = {v for hold in campaign.open_holds for name, v in hold.labels if name == attribute}
    groups = [
        Group(value, its, sum(cell.stage == "repair" for cell in its), value in held)
        for value, its in cells.items()
    ]
    groups.sort(key=lambda group: (not group.value, natural_order(group.value)))
    if attribute == RACK:
        places = {cell.position for group in groups for cell in group.cells}
        rank = {place: at for at, place in enumerate(sorted(places, key=natural_order))}
        for group in groups:
            group.cells.sort(key=lambda cell: rank[cell.position])
    elif attribute == STAGE and cells.keys() <= set(STAGES):
        groups.sort(key=lambda group: STAGES.index(group.value))
    else:
        groups.sort(key=lambda group: (not group.is_held, -group.in_repair / len(group.cells)))
    return groups


def most_pressing(groups: list[Group], room: int) -> list[Group]:
    """All, if there is room for their servers. Otherwise those that most need a look, in order."""
    if sum(len(group.cells) for group in groups) <= room:
        return groups

    def need(group: Group) -> tuple[bool, int, int]:
        return group.is_held, group.in_repair, sum(bool(cell.trouble) for cell in group.cells)

    chosen = set()
    for group in sorted(groups, key=need, reverse=True):
        if any(need(group)) and len(group.cells) <= room:
            chosen.add(group.value)
            room -= len(group.cells)
    return [group for group in groups if group.value in chosen]
