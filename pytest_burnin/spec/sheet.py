"""A delivery sheet: its header, and the servers in its rows."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_burnin.results.secrets import KNOWN
from pytest_burnin.spec.errors import SpecError
from pytest_burnin.spec.tables import (
    MOST_TITLE_ROWS,
    Line,
    body_of,
    divides,
    error_in,
    headings_of,
    is_a_banner,
    is_an_error,
    read_tables,
)

# The most telling first: a "server" or "name" column may hold something else.
HOST_COLUMNS = (
    *("hostname", "hostnames", "host_name", "host", "hosts", "fqdn"),
    *("node_name", "nodename", "server_name", "servername", "node", "nodes", "server", "name"),
)
_NO_HOSTS = len(HOST_COLUMNS)
_USUAL_NAMES = {
    **dict.fromkeys(("rack_id", "rack_name", "rack_no", "rack_number"), "rack"),
    **dict.fromkeys(("pallet_id", "pallet_no", "pallet_number"), "pallet"),
    **dict.fromkeys(("serial_number", "serial_no", "s_n", "sn"), "serial"),
    **dict.fromkeys(("bmc_ip", "bmc_address", "bmc_host", "bmc_hostname", "ipmi_ip"), "bmc"),
    "power_feed": "feed",
    "leaf_switch": "leaf",
}
STEERING = ("rack", "feed", "leaf", "bmc")  # they decide how a server is tested
READ = KNOWN.union(STEERING)
# In brackets after a heading, or above it, these leave its meaning alone. "(password)" does not.
_PLAIN_WORDS = re.compile(
    r"(?:(?:\d+|[a-z]|ru|id|no|nr|number|name|short|fqdn|dns|ip|ipv4|ipv6|address|optional|required"
    r"|server|node|host|system|chassis|hardware|identity|identification|asset|rack|location|place"
    r"|position|power|network|delivery|shipment|shipping|logistics|info|information|details)s?"
    r"(?:_|$))*"
)
_DEVICE = re.compile(r"(bmc|ipmi|idrac|ilo|xcc|feed|pdu|psu|leaf|switch|tor|gpu|cpu|nic)(e?s)?")
_RACK_BANNER = re.compile(r"rack[\s_:#-]*[a-z]{0,3}[\d.-]*\d[a-z]?|rack[\s:]+[a-z]", re.I)


class Row(NamedTuple):
    where: str
    hosts: str
    attributes: dict[str, str]


def _slug(written: str) -> str:
    return re.sub(r"[\W_]+", "_", written.lower()).strip("_")


def _is_plain(words: str) -> bool:
    return bool(_PLAIN_WORDS.fullmatch(_slug(words)))


def column_name(written: str) -> str:
    name = _slug(written.partition("(")[0])
    return _USUAL_NAMES.get(name, name)


def attribute_name(written: str) -> str:
    return column_name(written) if _is_plain(written.partition("(")[2]) else _slug(written)


def read_sheet(path: Path, listed: Collection[str], remarks: list[str]) -> Iterator[Row]:
    """Rows have all their columns. `remarks` is told of each worksheet or row that is not read."""
    tables = read_tables(path, _header_of, remarks)
    headers = [_header_of(table) for table in tables]
    ranks = [
        _NO_HOSTS if at is None else _rank(t[at]) for t, at in zip(tables, headers, strict=True)
    ]
    if min(ranks, default=_NO_HOSTS) == _NO_HOSTS:
        problem = "has no host column; head it host, hostname, node or server"
        raise SpecError(str(path), ". ".join([problem, *remarks]))
    for table, at, rank in zip(tables, headers, ranks, strict=True):
        # "name" may head the contacts.
        if at is not None and (rank < HOST_COLUMNS.index("name") or rank == min(ranks)):
            first, last = _rows_of_the_header(table, at)
            yield from _rows(table[first : last + 1], table[last + 1 :], listed, remarks)
        elif table:
            remarks.append(f"{table[0].where}: this worksheet has no host column, and was not read")


def _rank(line: Line) -> int:
    names = set(map(column_name, line.cells))
    return next((at for at, name in enumerate(HOST_COLUMNS) if name in names), _NO_HOSTS)


def _header_of(lines: Sequence[Line]) -> int | None:
    """The row with the most telling name for hosts; of two alike, a title is the narrower."""
    found = [
        (rank, sum(map(bool, line.cells)) < 2, at)
        for at, line in enumerate(lines[:MOST_TITLE_ROWS])
        if (rank := _rank(line)) != _NO_HOSTS
    ]
    return min(found)[2] if found else None


def _rows_of_the_header(lines: Sequence[Line], at: int) -> tuple[int, int]:
    """Its first and its last, given the one that names the hosts."""
    line = lines[at]
    host = list(map(column_name, line.cells)).index(HOST_COLUMNS[_rank(line)])
    for below in lines[at + 1 : at + 2]:
        is_no_server = not below.cells[host] or _rank(below) != _NO_HOSTS
        if host in below.above or (divides(line, below) and is_no_server):
            return at, at + 1
    if at and divides(upper := lines[at - 1], line):
        is_a_title = sum(map(bool, upper.cells)) == 1 and any(upper.cells[: host + 1])
        return at - (not is_a_title), at
    return at, at


def _columns(header: Sequence[Line], listed: Collection[str]) -> tuple[list[str], str]:
    """Each one's name, and that of the hosts'."""
    headings, names = headings_of(header), []
    for group, own in headings:
        both = attribute_name(f"{group} {own}")
        has_a_meaning = both in READ or both in HOST_COLUMNS or both in listed
        names.append(both if has_a_meaning or not _is_plain(group) else attribute_name(own))
    # A host and a rack are needed whatever else their headings say, as in "Rack (hall B)".
    has_hosts = any(name in names for name in HOST_COLUMNS)
    for at, (group, own) in enumerate(headings):
        name = column_name(own)
        is_needed = name == "rack" or (name in HOST_COLUMNS and not (group and has_hosts))
        # Under any group, "Pallet" is one. "Leaf" may be its password, and "Serial" a PDU's.
        is_clear = attribute_name(own) in (*READ, *listed) and not _DEVICE.fullmatch(_slug(own))
        is_needed |= is_clear and not any(map(_DEVICE.fullmatch, _slug(group).split("_")))
        if is_needed and name not in names and names[at] not in (*READ, *listed):
            names[at] = name
    if not (host := next((name for name in HOST_COLUMNS if name in names), None)):
        raise SpecError(header[0].where, "it has no host column; head one host or hostname")
    for name in (host, *sorted(KNOWN), *listed):
        if names.count(name) > 1:
            raise SpecError(header[0].where, f"two columns are called {name!r}; rename one")
    return names, host


def _rows(
    header: Sequence[Line], body: Sequence[Line], listed: Collection[str], remarks: list[str]
) -> list[Row]:
    columns, host_column = _columns(header, listed)
    rows: list[Row] = []
    rack, spoilt = "", set()
    for line in body_of(header, body):
        where, filled = line.where, [cell for cell in line.cells if cell]
        is_a_rack = len(filled) == 1 < len(columns) and _RACK_BANNER.fullmatch(filled[0])
        if is_a_rack or is_a_banner(line, header):
            rack = filled[0] if is_a_rack and "rack" not in columns else ""
            if not is_a_rack:
                remarks.append(f"{where}: one cell spans this row, so it was not read as a server")
            continue
        values = {"rack": rack} if rack else {}
        for name, cell in zip(columns, line.cells, strict=False):
            if not (name in READ or name in listed or name == host_column) or not is_an_error(cell):
                if name and cell:
                    values.setdefault(name, cell)
            elif name in (host_column, *STEERING):
                raise SpecError(where, f"{error_in(name, cell)}; correct it")
            elif name not in spoilt:
                spoilt.add(name)
                remarks.append(f"{where}: {error_in(name, cell)}; all such count as empty")
        if not (hosts := values.pop(host_column, None)):
            raise SpecError(where, f"its {host_column} cell is empty; fill it, or remove the row")
        if hosts.lower() in ("total", "totals", "subtotal", "sum"):
            raise SpecError(where, "it looks like a total, and not a server; remove the row")
        if rows and rows[-1].hosts == hosts and columns.index(host_column) in line.above:
            _add_a_rack_unit(rows[-1], where, values)
        else:
            rows.append(Row(where, hosts, values))
    return rows


def _add_a_rack_unit(server: Row, where: str, values: dict[str, str]) -> None:
    """A further row of a host that is merged over several fills what the first left empty."""
    for name, value in values.items():
        if server.attributes.setdefault(name, value) != value and name == "rack":
            raise SpecError(where, f"{server.hosts} is in two racks; correct one")
