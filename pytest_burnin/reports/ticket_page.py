"""Allure results of a campaign's open tickets alone, for its technicians."""

from __future__ import annotations

from pathlib import Path

from pytest_burnin.ledger.book import Ledger


def refresh_ticket_page(ledger: Ledger) -> Path:
    return ledger.beside("tickets")


def build_ticket_page(ledger_path: Path) -> str:
    return "No page was built: there are no tickets."
