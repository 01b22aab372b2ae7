"""A CSV or xlsx file, read as rows of text that know their place and their merged cells."""

from __future__ import annotations

import bisect
import csv
import io
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from pytest_burnin.spec.errors import SpecError
from pytest_burnin.spec.yaml_file import decode, read_at_most

MOST_TITLE_ROWS = 50

_MOST_BYTES = 32 * 2**20
_MOST_UNPACKED_BYTES = 256 * 2**20
_MOST_CELLS = 2_000_000
_MOST_ROWS, _MOST_COLUMNS = 2**20, 2**14  # as in Excel
_TOO_MANY_CELLS = f"it has over {_MOST_CELLS:,} cells; copy the rows and columns that are needed"
_UNCALCULATED = re.compile(
    rb'<c (?![^>]{0,80}t="str")[^>]{0,80}><f>[^<]{0,8192}</f>(<v ?/>|<v></v>)?</c>'
)
_CELLS = (b"<c ", b"<c>", b"<c/", b":c ")
_TEXTS_AND_STYLES = (b"<si>", b"<si/", b":si>", b"<xf ", b"<xf/", b":xf ")
_MERGED = re.compile(rb"mergeCell\s+ref=[\"']([A-Z]{1,3}\d{1,7}:[A-Z]{1,3}\d{1,7})")
# A CSV has them in the language of the spreadsheet that saved it.
_FORMULA_ERROR = re.compile(r"#(N/?[ADV]|N/B|I/T|GETTING_DATA|\S{2,12}[!?])|Err:\d{3}", re.I)


class Line(NamedTuple):
    where: str
    cells: list[str]
    above: Collection[int] = ()  # columns that are merged with the cell above, and repeat it
    beside: Collection[int] = ()  # columns that are merged with the cell to their left


HeaderFinder = Callable[[Sequence[Line]], int | None]


def read_tables(path: Path, header_of: HeaderFinder, remarks: list[str]) -> list[list[Line]]:
    """The filled rows of each visible worksheet. A CSV's header tells which separator it has."""
    raw = read_at_most(path, _MOST_BYTES)
    if raw.startswith(b"\xd0\xcf\x11\xe0"):
        raise SpecError(str(path), "is an old or encrypted Excel file; save it as .xlsx or CSV")
    if not raw.startswith(b"PK\x03\x04"):
        return [_csv(path, raw, header_of)]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions
            return list(_worksheets(path, raw, remarks))
    except Exception as error:  # a damaged file raises almost anything
        why = str(error) or type(error).__name__
        raise SpecError(str(path), f"cannot be read as .xlsx: {why}") from None


def is_an_error(cell: str) -> bool:
    return bool(_FORMULA_ERROR.fullmatch(cell))


def error_in(heading: str, cell: str) -> str:
    return f"its {heading} cell holds {cell}, the error of a formula"


def divides(upper: Line, lower: Line) -> bool:
    """Whether a merged heading in `upper` stands over several in `lower`."""
    return any(lower.cells[at] for at in upper.beside)


def headings_of(header: Sequence[Line]) -> list[tuple[str, str]]:
    """Of a header of one row or two: each column's group, if it has one, and its own heading."""
    upper, lower = header[0], header[-1]
    headings, group = [], ""
    for at, (top, own) in enumerate(zip(upper.cells, lower.cells, strict=True)):
        group = group if at in upper.beside else top
        headings.append((group, own) if own and own != top else ("", top))
    return headings


def body_of(header: Sequence[Line], lines: Sequence[Line]) -> Iterator[Line]:
    """`lines`, less remarks and the header's repeats."""
    for line in lines:
        first, *rest = line.cells
        is_a_remark = first.startswith("#") and not any(rest) and not is_an_error(first)
        if is_a_remark or any(line.cells == each.cells for each in header):
            continue
        if any(line.cells[len(header[-1].cells) :]):
            problem = "it has more cells than the header; quote a cell with a comma"
            raise SpecError(line.where, problem)
        yield line


def is_a_banner(line: Line, header: Sequence[Line]) -> bool:
    """One cell across several of the table's columns, which heads the rows after it."""
    return any(divides(line, each) for each in header) and sum(map(bool, line.cells)) == 1


def _csv(path: Path, raw: bytes, header_of: HeaderFinder) -> list[Line]:
    text = decode(raw)

    def split(separator: str, strict: bool = False) -> Iterator[Line]:
        lines = io.StringIO(text, newline="")
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
        starts, count = 1, 0
        try:
            for cells in reader:
                if len(cells) > _MOST_COLUMNS:
                    raise SpecError(f"{path}:{starts}", f"it has over {_MOST_COLUMNS:,} columns")
                if any(cells := [cell.strip() for cell in cells]):
                    if (count := count + len(cells)) > _MOST_CELLS:
                        raise SpecError(str(path), _TOO_MANY_CELLS)
                    yield Line(f"{path}:{starts}", cells)
                starts = reader.line_num + 1
        except csv.Error as error:
            raise SpecError(f"{path}:{starts}", f"not valid CSV: {error}") from None

    def header_width(separator: str) -> int:
        top = [line for _, line in zip(range(MOST_TITLE_ROWS), split(separator), strict=False)]
        return 0 if (at := header_of(top)) is None else len(top[at].cells)

    # Strictly, or a quotation mark that is never closed would swallow the rows after it.
    return list(split(max(",;\t|", key=header_width), strict=True))


class _Allowance:
    """Counts the cells that a workbook implies, which may be far more than it holds."""

    def __init__(self) -> None:
        self._left = _MOST_CELLS

    def take(self, cells: int) -> None:
        self._left -= cells
        if self._left < 0:
            raise ValueError(_TOO_MANY_CELLS)


def _worksheets(path: Path, raw: bytes, remarks: list[str]) -> Iterator[list[Line]]:
    import openpyxl  # slow to import, and seldom needed

    archive, allowance = zipfile.ZipFile(io.BytesIO(raw)), _Allowance()
    if sum(part.file_size for part in archive.infolist()) > _MOST_UNPACKED_BYTES:
        raise ValueError(f"it unpacks to more than {_MOST_UNPACKED_BYTES // 2**20} MiB")
    cells, others = _Allowance(), _Allowance()
    for xml in map(archive.read, archive.namelist()):
        cells.take(sum(map(xml.count, _CELLS)))
        others.take(sum(map(xml.count, _TEXTS_AND_STYLES)))
    # Only when it is read-only does openpyxl not make every cell of a merged range.
    book: Any = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True)
    for sheet in book.worksheets:
        where = f"{path}, {sheet.title}"
        if sheet.sheet_state != "visible":
            remarks.append(f"{where}: this worksheet is hidden, and was not read")
            continue
        if _UNCALCULATED.search(xml := archive.read(sheet._worksheet_path)):
            raise ValueError(
                "its formulas have no values yet; open it in a spreadsheet and save it"
            )
        yield _merged(where, _filled_rows(sheet, allowance), xml, allowance)


def _filled_rows(sheet: Any, allowance: _Allowance) -> dict[int, list[str]]:
    """By number, and all as wide as the widest."""
    sheet.reset_dimensions()  # programs state them wrongly, and rows beyond them would be lost
    rows = {}
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > _MOST_ROWS:
            raise ValueError(f"it has over {_MOST_ROWS:,} rows")
        allowance.take(len(row))
        if any(cells := list(map(_cell_text, row))):
            while not cells[-1]:
                cells.pop()
            rows[number] = cells
    width = max(map(len, rows.values()), default=0)
    for cells in rows.values():
        allowance.take(width - len(cells))
        cells += [""] * (width - len(cells))
    return rows


def _merged(
    where: str, rows: dict[int, list[str]], xml: bytes, allowance: _Allowance
) -> list[Line]:
    """A range counts only as far as it meets filled rows and columns."""
    from openpyxl.utils import range_boundaries

    numbers = list(rows)
    above: dict[int, set[int]] = defaultdict(set)
    beside: dict[int, set[int]] = defaultdict(set)
    for match in _MERGED.finditer(xml):
        left, top, right, bottom = (each or 1 for each in range_boundaries(match[1].decode()))
        first = rows.get(top, [])
        if left > len(first) or not first[left - 1]:
            continue
        within = numbers[bisect.bisect_left(numbers, top) : bisect.bisect(numbers, bottom)]
        others = range(left, min(right, len(first)))
        allowance.take(len(within) * (1 + len(others)) - 1)
        for number in within:
            rows[number][left - 1 : left + len(others)] = [first[left - 1], *[""] * len(others)]
            beside[number].update(others)
            if number > top:
                above[number].add(left - 1)
    return [
        Line(f"{where}, row {number}", cells, above.get(number, ()), beside.get(number, ()))
        for number, cells in rows.items()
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
