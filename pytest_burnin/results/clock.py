"""Where the time comes from, and the one way in which times are written."""

from __future__ import annotations

import time
from datetime import datetime, timezone
from typing import Protocol


class Clock(Protocol):
    """The `time` module, or a simulated server's clock."""

    def monotonic(self) -> float: ...

    def time(self) -> float: ...


def timestamp(seconds: float | None = None) -> str:
    """ISO 8601 in UTC, of now or of a Unix time."""
    moment = datetime.fromtimestamp(time.time() if seconds is None else seconds, timezone.utc)
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")
