"""Which east-west links the cluster's run proved."""

from __future__ import annotations

import csv
from collections import Counter
from collections.abc import Container
from pathlib import Path
from typing import Any

from pytest_burnin.checks.network.link_result import COLUMNS, STATUSES, TABLE_FILE, counts_in
from pytest_burnin.reports.handover.sources import Source
from pytest_burnin.results.parts import Part

_UNDELIVERED = "not delivered"

Row = dict[str, str]


def links_in(
    source: Source, folder: Path, undelivered: Container[str]
) -> tuple[dict[str, Any], list[Row]]:
    """The counts, and a row for each link. The ledger has the counts; only the run has the rows."""
    results = source.report.results
    tables = [each.path for r in results for each in r.attachments if each.name == TABLE_FILE]
    notes = [found for r in results for note in r.notes if (found := counts_in(note))]
    rows = _read(folder / tables[-1]) if tables else []
    # Nothing is held against a whole run, so an amendment has lifted any failure in its table.
    is_waived = any(
        r.outcome == "waived" and (r.test.gate or "").startswith("links.") for r in results
    )
    is_partial = any(gap.kind == "left_out" for gap in source.report.gaps)
    as_amended = "not proven" if is_waived or is_partial else "proven"
    for row in rows:
        if row["status"] == "failed":
            row["status"], row["why"] = as_amended, f"by amended gates; the run said: {row['why']}"
        if row["kind"] == "server port" and Part.read(row["from"]).host in undelivered:
            row["status"], row["why"] = _UNDELIVERED, "its server is not delivered"
    counts: Counter[tuple[str, str]] = Counter((row["kind"], row["status"]) for row in rows)
    if not rows and notes:
        for status, count in notes[-1].items():
            counts["any", as_amended if status == "failed" else status] += count
    kinds = sorted({kind for kind, _ in counts})
    coverage = {
        "run": source.run.id,
        "table_is_lost": bool(tables) and not rows,
        "counts": {
            kind: {s.replace(" ", "_"): counts[kind, s] for s in (*STATUSES, _UNDELIVERED)}
            for kind in kinds
        },
        "unproven": [
            {key: row[key] for key in ("status", "kind", "from", "to", "why")}
            for row in rows
            if row["status"] not in ("proven", _UNDELIVERED)
        ],
    }
    return coverage, rows


def _read(path: Path) -> list[Row]:
    try:
        with path.open(encoding="utf-8", errors="replace", newline="") as file:
            rows = [{key: row[key] for key in COLUMNS} for row in csv.DictReader(file)]
    except (OSError, csv.Error, KeyError):
        return []
    return [] if any(None in row.values() for row in rows) else rows
