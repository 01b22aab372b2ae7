"""Every link with both of its ends, and whether it is proven, failed or not proven."""

from __future__ import annotations

from collections import Counter
from typing import Any, Literal

Status = Literal["proven", "failed", "not proven"]

# The gates that must each have spoken for a link. One that is waived proves nothing.
_OWED = {
    "server port": ("ports", "throughput", "port_errors", "error_rate"),
    "switch link": ("switch_links", "switch_errors", "error_rate", "switch_traffic"),
}
_UNKNOWN = "unknown"


class LinkTable:
    def __init__(self, rows: dict[str, dict[str, Any]]) -> None:
        """`rows` is JSON, which it fills."""
        self._rows = rows

    def enter(self, link: str, kind: str, near: str, far: str | None) -> None:
        row = self._rows.setdefault(link, {"kind": kind, "from": near, "to": None, "marks": {}})
        row["to"] = far or row["to"]

    def measure(self, link: str, sent: float | None, received: float | None) -> None:
        self._rows[link]["gbit"] = [each and round(each, 3) for each in (sent, received)]

    def mark(self, link: str, gate: str, status: Status, why: str = "") -> None:
        """No later attempt takes a failure back."""
        if link not in self._rows:
            self.enter(link, "other", link, None)
        marks = self._rows[link]["marks"]
        if marks.get(gate, [""])[0] != "failed":
            marks[gate] = [status, why]

    def rows(self) -> list[dict[str, object]]:
        """The worst first."""
        listed = []
        for row in self._rows.values():
            status, why = _standing(row)
            sent, received = row.get("gbit", (None, None))
            ends = {"kind": row["kind"], "from": row["from"], "to": row["to"] or _UNKNOWN}
            rates = {"sent Gb/s": sent, "received Gb/s": received}
            listed.append({"status": status, **ends, **rates, "why": why})
        return sorted(listed, key=lambda row: row["status"])

    def counts(self) -> str:
        counts = Counter(_standing(row)[0] for row in self._rows.values())
        each = ", ".join(f"{counts[s]:,} {s}" for s in ("proven", "failed", "not proven"))
        return f"of {len(self._rows):,} links, {each}"


def _standing(row: dict[str, Any]) -> tuple[str, str]:
    marks = row["marks"]
    for status in ("failed", "not proven"):
        if whys := [why for mark, why in marks.values() if mark == status]:
            return status, "; ".join(dict.fromkeys(whys))
    if row["kind"] not in _OWED:
        return "not proven", "it is on no path between the servers under test"
    if owed := [f"links.{gate}" for gate in _OWED[row["kind"]] if gate not in marks]:
        return "not proven", f"not judged by {', '.join(owed)}"
    return "proven", ""
