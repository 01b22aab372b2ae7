"""A ledger that is only read, on a thread of its own: SQLite binds a connection to one."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from pytest_burnin.ledger.book import Ledger

Answer = TypeVar("Answer")

_PATIENCE_MS = 5000  # an amendment may keep the file for minutes, and the page should say so


class Reader:
    """Each query is a statement of its own, so no lock is held while a page is made."""

    def __init__(self, path: Path) -> None:
        self._path, self._thread = path, ThreadPoolExecutor(1, "ledger")
        self._ledger: Ledger | None = None
        self._inode: int | None = None

    async def ask(self, question: Callable[[Ledger], Answer]) -> Answer:
        """`question` gets the campaign as it is now."""
        return await asyncio.wrap_future(self._thread.submit(lambda: question(self._current())))

    def close(self) -> None:
        self._thread.submit(self._forget)
        self._thread.shutdown()

    def _current(self) -> Ledger:
        if self._ledger and _inode_of(self._ledger.path) != self._inode:
            self._forget()  # an open file would go on showing a campaign that is gone
        if not self._ledger:
            self._ledger = Ledger(self._path)
            self._ledger.file.ask("PRAGMA query_only = ON")
            self._ledger.file.ask(f"PRAGMA busy_timeout = {_PATIENCE_MS}")
            self._inode = _inode_of(self._ledger.path)
        self._ledger.refresh()
        return self._ledger

    def _forget(self) -> None:
        if self._ledger:
            self._ledger.close()
        self._ledger = None


def _inode_of(path: Path) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None
