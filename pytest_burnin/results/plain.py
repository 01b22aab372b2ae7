"""Records as plain data. Every probe imports this, so it imports nothing itself."""

from __future__ import annotations

from typing import Any


def fields_of(record: Any) -> dict[str, Any]:
    """For `json.dumps(default=...)`, which is many times quicker than `asdict`."""
    if not hasattr(type(record), "__dataclass_fields__"):
        raise TypeError(f"Object of type {type(record).__name__} is not JSON serializable")
    if hasattr(record, "stored"):  # it has a shorter form of its own
        return dict(record.stored())
    return {name: getattr(record, name) for name in record.__dataclass_fields__}
