"""A delivery sheet, as CSV or xlsx, read as text with the place of each row."""

from __future__ import annotations

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from pytest_burnin.spec.errors import SpecError
from pytest_burnin.spec.yaml_file import decode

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
_UNCALCULATED = re.compile(
    rb'<c (?![^>]{0,80}t="str")[^>]{0,80}><f>[^<]{0,8192}</f>(<v ?/>|<v></v>)?</c>'
)
_MOST_BYTES = 32 * 2**20
_MOST_UNPACKED_BYTES = 256 * 2**20
_MOST_CELLS = 5_000_000
MOST_TITLE_ROWS = 50

Line = tuple[str, list[str]]  # where it is, and its cells
HeaderFinder = Callable[[Sequence[Line]], int | None]


class Row(NamedTuple):
    where: str
    hosts: str
    attributes: dict[str, str]


def column_name(written: str) -> str:
    name = re.sub(r"[\W_]+", "_", written.lower().partition("(")[0]).strip("_")
    return _USUAL_NAMES.get(name, name)


def read_tables(path: Path, header_of: HeaderFinder) -> list[list[Line]]:
    """The filled rows of each visible worksheet. A CSV's header tells which separator it has."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        raise SpecError(str(path), f"cannot be read: {why}") from None
    if len(raw) > _MOST_BYTES:
        raise SpecError(str(path), f"is larger than {_MOST_BYTES // 2**20} MiB")
    if raw.startswith(b"\xd0\xcf\x11\xe0"):
        raise SpecError(str(path), "is an old or encrypted Excel file; save it as .xlsx or CSV")
    return _worksheets(path, raw) if raw.startswith(b"PK\x03\x04") else [_csv(path, raw, header_of)]


def read_sheet(path: Path, remarks: list[str]) -> Iterator[Row]:
    """`remarks` is told of each worksheet that is not read."""
    tables = read_tables(path, _header_of)
    headers = [_header_of(table) for table in tables]
    ranks = [
        _NO_HOSTS if at is None else _rank(t[at]) for t, at in zip(tables, headers, strict=True)
    ]
    if min(ranks, default=_NO_HOSTS) == _NO_HOSTS:
        raise SpecError(str(path), "has no host column; head it host, hostname, node or server")
    for table, at, rank in zip(tables, headers, ranks, strict=True):
        if rank < HOST_COLUMNS.index("name") or rank == min(ranks):  # "name" may head the contacts
            yield from _rows(table[at:])
        elif table:
            remarks.append(f"{table[0][0]}: this worksheet has no host column, and was not read")


def _rank(line: Line) -> int:
    names = set(map(column_name, line[1]))
    return next((at for at, name in enumerate(HOST_COLUMNS) if name in names), _NO_HOSTS)


def _header_of(lines: Sequence[Line]) -> int | None:
    """The row with the most telling name for hosts; of two alike, a title is the narrower."""
    found = [
        (rank, sum(map(bool, line[1])) < 2, at)
        for at, line in enumerate(lines[:MOST_TITLE_ROWS])
        if (rank := _rank(line)) != _NO_HOSTS
    ]
    return min(found)[2] if found else None


def body_of(lines: Sequence[Line]) -> Iterator[Line]:
    """The rows under the header, which is the first, less remarks and the header's repeats."""
    (_, header), *body = lines
    for where, cells in body:
        is_a_remark = cells[0].startswith("#") and not any(cells[1:])
        if cells == header or is_a_remark:
            continue
        if any(cells[len(header) :]):
            raise SpecError(where, "it has more cells than the header; quote a cell with a comma")
        yield where, cells


def _rows(lines: Sequence[Line]) -> Iterator[Row]:
    header_at, header = lines[0]
    columns = [column_name(cell) for cell in header]
    if twice := [name for name in columns if name and columns.count(name) > 1]:
        raise SpecError(header_at, f"two columns are called {twice[0]!r}; rename one")
    host_column = next(name for name in HOST_COLUMNS if name in columns)
    for where, cells in body_of(lines):
        values = {name: cell for name, cell in zip(columns, cells, strict=False) if name and cell}
        if host_column not in values:
            raise SpecError(where, f"its {host_column} cell is empty; fill it, or remove the row")
        if values[host_column].lower() in ("total", "totals", "subtotal", "sum"):
            raise SpecError(where, "it looks like a total, and not a server; remove the row")
        yield Row(where, values.pop(host_column), values)


def _csv(path: Path, raw: bytes, header_of: HeaderFinder) -> list[Line]:
    text = decode(raw)

    def split(separator: str, strict: bool = False) -> Iterator[Line]:
        lines = io.StringIO(text, newline="")
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
        starts = 1
        try:
            for cells in reader:
                if any(cells := [cell.strip() for cell in cells]):
                    yield f"{path}:{starts}", cells
                starts = reader.line_num + 1
        except csv.Error as error:
            raise SpecError(f"{path}:{starts}", f"not valid CSV: {error}") from None

    def header_width(separator: str) -> int:
        top = [line for _, line in zip(range(MOST_TITLE_ROWS), split(separator), strict=False)]
        return 0 if (at := header_of(top)) is None else len(top[at][1])

    # Strictly, or a quotation mark that is never closed would swallow the rows after it.
    return list(split(max(",;\t|", key=header_width), strict=True))


def _worksheets(path: Path, raw: bytes) -> list[list[Line]]:
    import openpyxl  # slow to import, and seldom needed

    try:
        archive = zipfile.ZipFile(io.BytesIO(raw))
        if sum(part.file_size for part in archive.infolist()) > _MOST_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to more than {_MOST_UNPACKED_BYTES // 2**20} MiB")
        sheets = (archive.read(name) for name in archive.namelist() if "/worksheets/" in name)
        if any(map(_UNCALCULATED.search, sheets)):
            raise ValueError(
                "its formulas have no values yet; open it in a spreadsheet and save it"
            )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions
            book = openpyxl.load_workbook(io.BytesIO(raw), data_only=True)
    except Exception as error:  # a damaged file raises almost anything
        raise SpecError(str(path), f"cannot be read as .xlsx: {error}") from None
    return [_lines_of(path, sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"]


def _lines_of(path: Path, sheet: Any) -> list[Line]:
    if sheet.max_row * sheet.max_column > _MOST_CELLS:
        raise SpecError(f"{path}, {sheet.title}", f"has over {_MOST_CELLS:,} cells; save it as CSV")
    rows = [[_cell_text(cell) for cell in row] for row in sheet.iter_rows()]
    filled = [any(cells) for cells in rows]
    for merged in sheet.merged_cells.ranges:  # as one rack beside several servers
        for cells in rows[merged.min_row : merged.max_row]:
            cells[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
    return [
        (f"{path}, {sheet.title}, row {at + 1}", cells)
        for at, cells in enumerate(rows)
        if filled[at]
    ]


def _cell_text(cell: Any) -> str:
    """As the spreadsheet shows it, so that 7 in the format 000 is 007."""
    value = cell.value
    if isinstance(value, datetime):
        return value.isoformat().removesuffix("T00:00:00")
    if type(value) in (int, float) and value % 1 == 0:
        width = len(cell.number_format) if set(cell.number_format) == {"0"} else 0
        return str(int(value)).zfill(width)
    return "" if value is None else str(value).strip()
