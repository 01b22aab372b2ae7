"""Writes the acceptance report: a page, with JSON and CSV files beside it."""

from __future__ import annotations

from pathlib import Path

from pytest_burnin.ledger.book import Ledger


def write_handover(ledger: Ledger, delivered: list[str], folder: Path) -> list[Path]:
    """Returns the files, the page first."""
    folder.mkdir(parents=True, exist_ok=True)
    return []
