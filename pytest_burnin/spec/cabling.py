"""A cabling sheet: which port should be joined to which."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

from pytest_burnin.spec.errors import SpecError
from pytest_burnin.spec.sheet import column_name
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

# By the number of ports that a switch has, how many each level of its labels has. The profile
# "split-ready" doubles the ports, whether or not one is split.
_LEVELS = {
    36: (36,),  # Switch-IB
    40: (40,),  # Quantum: port, split
    80: (40, 2),
    64: (32, 2),  # Quantum-2: cage, port, split
    128: (32, 2, 2),
}
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_WORDED_DATE = re.compile(rf"\d\d?[-. ]+{_MONTH}.*|{_MONTH}[-. ]\d+", re.I)
_YEAR_FIRST = re.compile(r"(?P<y>\d{4})[-/.](?P<m>\d\d?)[-/.](?P<d>\d\d?)([ T].*)?")
_YEAR_LAST = re.compile(r"(?P<m>\d\d?)[-/.](?P<d>\d\d?)[-/.](?P<y>\d{4})( .*)?")
_DAY_ZERO = date(1899, 12, 30)  # of a date whose cell was formatted as text afterwards
_MOST_SPLITS = 8


def port_labels(ports: int | None) -> dict[int, str]:
    """By ibnetdiscover's number. Empty for a switch whose labels are not known."""
    # SHARP's port, the odd one, has no cable.
    if not (levels := _LEVELS.get((ports or 0) // 2 * 2)):
        return {}
    labels = ["1"]
    for count in levels:
        labels = [f"{label}/{at}" for label in labels for at in range(1, count + 1)]
    return dict(enumerate(labels, 1))


def port_numbers(written: Collection[str], ports: int | None) -> dict[str, int]:
    """Of the keys of one switch's ports, those that are labels.

    Empty unless all of these fit the switch: one that fits among others that do not may mean
    something else.
    """
    numbers = {label: number for number, label in port_labels(ports).items()}
    found = {}
    for key in (key for key in written if not key.isdecimal()):
        label = key.removeprefix("ib")
        if re.fullmatch(r"sw\d+p\d(s\d)?", label):  # NVOS
            label = "/".join(["1", *re.findall(r"\d+", label)])
        spellings = [label]
        if ports in (64, 65, 128, 129) and label.count("/") == 1:  # mlxlink's cage/port
            spellings = [f"1/{label}"]
        if ports in (80, 81, 128, 129):  # a port that is not split has its first half's number
            spellings.append(f"{spellings[0]}/1")
        if not (number := next(filter(None, map(numbers.get, spellings)), None)):
            return {}
        found[key] = number
    return found


def labels_from_dates(cells: Mapping[str, str]) -> dict[str, str]:
    """The labels that were typed, for the `cells` that have become dates. Each has its place.

    Excel takes 1/17/1 for 17 January 2001. The order of day, month and year was that of whoever
    typed it, and only one order makes every label of a sheet begin with 1.
    """
    dates = {cell: parts for cell in cells if (parts := _date_parts(cell)) is not None}
    orders: dict[str, dict[str, str]] = {"mdy": {}, "dmy": {}, "ymd": {}}
    for cell, parts in dates.items():
        for order in list(orders):
            label = [parts.get(letter, 0) for letter in order]
            if label[0] == 1 and 1 <= label[2] <= _MOST_SPLITS:
                orders[order][cell] = "/".join(map(str, label))
            else:
                del orders[order]
        if not orders:
            raise _lost(cells[cell], cell)
    first, *others = orders.values()
    for cell in dates:
        if any(other[cell] != first[cell] for other in others):
            raise _lost(cells[cell], cell)
    return first


def _date_parts(cell: str) -> dict[str, int] | None:
    if _WORDED_DATE.fullmatch(cell):
        return {}
    if re.fullmatch(r"[345]\d{4}", cell):
        cell = (_DAY_ZERO + timedelta(int(cell))).isoformat()
    if found := _YEAR_FIRST.fullmatch(cell) or _YEAR_LAST.fullmatch(cell):
        return {"y": int(found["y"]) - 2000, "m": int(found["m"]), "d": int(found["d"])}
    return None


def _lost(where: str, cell: str) -> SpecError:
    fix = "format the column as text, and then type its labels again"
    return SpecError(where, f"the port {cell!r} has become a date; {fix}")


_SIDES = {
    **dict.fromkeys(("from", "source", "src", "a", "1", "local", "near", "start"), "from"),
    **dict.fromkeys(("to", "destination", "dest", "dst", "b", "z", "2", "target"), "to"),
    **dict.fromkeys(("remote", "far", "peer", "neighbor", "neighbour"), "to"),
}
_DEVICES = {
    **dict.fromkeys(("host", "hostname", "server", "node", "fqdn"), "host"),
    **dict.fromkeys(("switch", "sw", "leaf", "tor"), "switch"),
    "spine": "spine",
    "core": "core",
}
_ADAPTERS = {"nic", "hca", "adapter"}
_PORTS = {"port", "interface", "if", "iface", "intf"}
_FILLERS = {"device", "name", "side", "end", "no", "number", "num", "id", "ib"}
_NOTHING = ("", "-", "?", "n/a", "#n/a", "#ref!", "tbd")


class Plug(NamedTuple):
    device: str
    port: str

    def __str__(self) -> str:
        return f"{self.device} port {self.port}"

    @property
    def key(self) -> Plug:
        """Equal for the usual spellings of one port."""
        port = re.sub(r"\s+", "", self.port.lower())
        port = re.sub(r"^(?:port|p|#)?0*(\d+)(?:\.0+)?$", r"\1", port)
        port = re.sub(r"^(ethernet|et)(?=\d)", "eth", port)
        if label := re.fullmatch(r"(?:eth|port|p|(ib))?(\d+(?:/\d+)+)", port):
            port = (label[1] or "") + re.sub(r"\b0+(?=\d)", "", label[2])
        if adapter := re.fullmatch(r"([a-z]\w*_\d+|hca-\d+)[/:](\d)", port):
            port = adapter[1] if adapter[2] == "1" else f"{adapter[1]}/{adapter[2]}"
        return Plug(short_name(self.device), port)


class Cable(NamedTuple):
    where: str  # its row
    a: Plug
    b: Plug


def short_name(written: str) -> str:
    """leaf01, from LEAF01, leaf01.example.com or MF0;leaf01:MQM9700/U1."""
    name = re.sub(r"^mf\d+;([^:]+):.*", r"\1", written.strip().lower())
    return name if re.fullmatch(r"[\d.]+", name) else name.partition(".")[0]


def read_cabling(path: Path, remarks: list[str] | None = None) -> list[Cable]:
    """`remarks` is told of each worksheet that is not read."""
    cables: list[Cable] = []
    taken: dict[Plug, Cable] = {}
    remarks = [] if remarks is None else remarks
    tables = [(t, _header_of(t)) for t in read_tables(path, _header_of, remarks) if t]
    if all(at is None for _, at in tables):
        raise SpecError(str(path), "has no header for cables; use from, from port, to, to port")
    for table, at in tables:
        if at is None:
            remarks.append(f"{table[0].where}: this worksheet lists no cables, and was not read")
            continue
        for cable in _without_dates(list(_cables(table[at:]))):
            other = taken.get(cable.a.key)
            if other and (other.b.key, other.a.key) == (cable.a.key, cable.b.key):
                continue  # some sheets list each cable from both of its ends
            for plug in (cable.a, cable.b):
                if other := taken.get(plug.key):
                    raise SpecError(cable.where, f"{plug} is listed twice; see {other.where}")
                taken[plug.key] = cable
            cables.append(cable)
    if not cables:
        raise SpecError(str(path), "lists no cables")
    return cables


def _ends(header: Sequence[str]) -> list[dict[str, list[int]]]:
    """For each end that the header describes, its device, adapter and port columns."""
    ends: dict[str, dict[str, list[int]]] = {}
    latest, columns = "", list(_columns_of_ends(header))
    has_hosts = any(named[:1] == ["host"] for _, _, named in columns)
    for at, words, named in columns:
        if words & (_PORTS | _ADAPTERS):
            # A bare "port" belongs to the device on its left.
            end = named[0] if named else "host" if words & _ADAPTERS and has_hosts else latest
            role = "port" if words & _PORTS else "adapter"
        elif named or "device" in words:
            end = latest = named[0] if named else f"column {at}"
            role = "device"
        else:
            continue
        ends.setdefault(end, {}).setdefault(role, []).append(at)
    return [roles for roles in ends.values() if "device" in roles and len(roles) > 1]


def _columns_of_ends(header: Sequence[str]) -> Iterator[tuple[int, set[str], list[str]]]:
    """Each with its place, its words, and the ends that those name."""
    for at, cell in enumerate(header):
        words = set(column_name(re.sub(r"(?<=[a-z])(?=[A-Z\d])", " ", cell)).split("_"))
        if words - {*_SIDES, *_DEVICES, *_ADAPTERS, *_PORTS, *_FILLERS}:
            continue  # such as "from rack" or "port speed"
        named = [names[word] for names in (_SIDES, _DEVICES) for word in sorted(words & {*names})]
        yield at, words, named


def _header_of(lines: Sequence[Line]) -> int | None:
    top = range(min(len(lines), MOST_TITLE_ROWS))
    return next((at for at in top if len(_ends(_header(lines[at : at + 2])[1])) >= 2), None)


def _header(lines: Sequence[Line]) -> tuple[Sequence[Line], list[str]]:
    """The rows of a header that begins `lines`, and its headings, as "Switch" over "Port"."""
    rows = lines[:2]
    upper, lower = rows[0], rows[-1]
    own = {at for end in _ends(upper.cells) for columns in end.values() for at in columns}
    if own and own.issubset(lower.above):
        return rows, upper.cells
    if divides(upper, lower) and sum(map(bool, upper.cells)) > 1:
        if len(_ends(lower.cells)) >= 2:
            return rows, lower.cells
        return rows, [" ".join(words).strip() for words in headings_of(rows)]
    return rows[:1], upper.cells


def _cables(lines: Sequence[Line]) -> Iterator[Cable]:
    (rows, header), header_at = _header(lines), lines[0].where
    ends = _ends(header)
    if len(ends) > 2:
        raise SpecError(header_at, "it has more than two ends; give each cable a row of its own")
    for first, *others in (columns for end in ends for columns in end.values()):
        if others:
            both = f"{header[first]!r} and {header[others[0]]!r}"
            raise SpecError(header_at, f"the columns {both} mean the same; rename one")
    columns = [at for end in ends for (at,) in end.values()]
    for line in body_of(rows, lines[len(rows) :]):
        where, cells = line.where, line.cells + [""] * len(header)
        for at in columns:
            if is_an_error(cells[at]) and cells[at].lower() not in _NOTHING:
                raise SpecError(where, f"{error_in(repr(header[at]), cells[at])}; correct it")
        if any(cells[at] for at in columns) and not is_a_banner(line, rows):
            yield Cable(where, *(_plug(where, header, cells, end) for end in ends))


def _without_dates(cables: Sequence[Cable]) -> Iterator[Cable]:
    labels = labels_from_dates({p.port: c.where for c in cables for p in (c.a, c.b)})
    for where, a, b in cables:
        yield Cable(where, *(Plug(device, labels.get(port, port)) for device, port in (a, b)))


def _plug(where: str, header: list[str], cells: list[str], end: dict[str, list[int]]) -> Plug:
    found = {role: cells[at] for role, (at,) in end.items() if cells[at].lower() not in _NOTHING}
    port = "/".join(found[role] for role in ("adapter", "port") if role in found)
    if "device" not in found or not port:
        (at,) = next(end[role] for role in end if role not in found)
        raise SpecError(where, f"its {header[at]!r} cell is empty; fill it, or remove the row")
    return Plug(found["device"], port)
