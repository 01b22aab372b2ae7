"""The `evidence` fixture: a place to attach text, tables, files and series."""

from __future__ import annotations

import csv
import io
import json
import mimetypes
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from pathlib import Path

Store = Callable[[str, str, Iterable[bytes]], None]  # name, media type, content

# Other code looks for these files.
TELEMETRY_SUFFIX = "-telemetry.csv"
DRIFT_FILE = "training-drift.csv"
CENSUS_FILE = "census.json"

_CHUNK_BYTES = 2**20
_LONGEST_NAME = 120


def unique_file_name(name: str, taken: set[str]) -> str:
    """`name` made safe for any file system and shell, and unlike all in `taken`, which it joins."""
    safe = re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip("-.")[-_LONGEST_NAME:] or "unnamed"
    stem, suffix = Path(safe).stem, Path(safe).suffix
    count = 1
    while safe in taken:
        count += 1
        safe = f"{stem}-{count}{suffix}"
    taken.add(safe)
    return safe


def link_tree(source: Path, destination: Path) -> None:
    shutil.copytree(source, destination, copy_function=lambda a, b: link_or_copy(Path(a), Path(b)))


def link_or_copy(source: Path, destination: Path) -> bool:
    """False if there is no such file."""
    try:
        os.link(source, destination)
    except OSError:
        if not source.is_file():
            return False
        shutil.copyfile(source, destination)
    return True


def inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return value


class Evidence:
    """Attaches to the running test or, inside a fixture, to every test that uses the fixture."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def text(self, name: str, text: str) -> None:
        self._store_text(name, ".txt", "text/plain", text)

    def json(self, name: str, value: object) -> None:
        self._store_text(
            name, ".json", "application/json", json.dumps(value, indent=2, default=str)
        )

    def table(self, name: str, rows: Iterable[Mapping[str, object]]) -> None:
        """Rows as CSV. The columns are their keys."""
        rows = list(rows)
        columns = list(dict.fromkeys(chain.from_iterable(rows)))
        sheet = io.StringIO()
        writer = csv.writer(sheet)
        writer.writerow(map(inert, columns))
        writer.writerows(map(inert, map(row.get, columns)) for row in rows)
        self._store_text(name, ".csv", "text/csv", sheet.getvalue())

    def series(self, name: str, points: Iterable[tuple[float, float]], unit: str = "value") -> None:
        """(seconds, value) pairs, as CSV."""
        column = "value (seconds)" if unit == "seconds" else unit
        self.table(name, ({"seconds": seconds, column: value} for seconds, value in points))

    def file(self, path: str | Path, name: str | None = None, media_type: str = "") -> None:
        """A copy of a file on the machine where the check runs."""
        path = Path(path)
        with path.open("rb") as file:
            if not media_type:
                guessed, compression = mimetypes.guess_type(path.name)
                binary = compression or b"\0" in file.peek(4096)
                unknown = "application/octet-stream" if binary else "text/plain"
                media_type = guessed if guessed and not compression else unknown
            self._store(name or path.name, media_type, iter(lambda: file.read(_CHUNK_BYTES), b""))

    def data(self, name: str, content: bytes, media_type: str = "application/octet-stream") -> None:
        starts = range(0, len(content), _CHUNK_BYTES)
        self._store(name, media_type, (content[at : at + _CHUNK_BYTES] for at in starts))

    def _store_text(self, name: str, suffix: str, media_type: str, text: str) -> None:
        if not name.endswith((suffix, ".log")):
            name += suffix
        self.data(name, text.encode(errors="replace"), media_type)
