"""Allure results of a campaign's open tickets alone, for its technicians."""

from __future__ import annotations

from pathlib import Path

from pytest_burnin.ledger.book import Ledger


def refresh_ticket_page(ledger: Ledger) -> Path:
    return ledger.beside("tickets")
