"""What a load did to the PSUs and the event log of each server, and whose fault that is."""

from __future__ import annotations

import hashlib
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pytest_burnin.formats.bmc import OWN_INLET, Event, inlet_rank
from pytest_burnin.results.common_cause import is_most

_AT_ONCE_SECONDS = 60.0
_LANDMARKS = 3
_CLEARED = re.compile(r"(?i)\b(log|sel|iml)\b.{0,20}\bcleared")


class Change(NamedTuple):
    kind: str  # alike in servers to which the same thing happened
    words: str
    at: float = 0


def shared(by_host: Mapping[str, Sequence[Change]], servers: int) -> dict[str, dict[str, Change]]:
    """By kind, and then by host, the changes that most of the `servers` had at once."""
    alike: dict[str, dict[str, Change]] = defaultdict(dict)
    for host, changes in by_host.items():
        for change in changes:
            alike[change.kind].setdefault(host, change)
    found = {}
    for kind, each in alike.items():
        middle = statistics.median_low(change.at for change in each.values())
        at_once = {h: c for h, c in each.items() if abs(c.at - middle) <= _AT_ONCE_SECONDS}
        if is_most(len(at_once), servers):
            found[kind] = at_once
    return found


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()[:16]


def _landmark(event: Event) -> str:
    return _digest(event.folded_key or event.key)


def _by_log(events: Iterable[Event]) -> dict[str, list[Event]]:
    logs = defaultdict(list)
    for event in events:
        logs[event.log].append(event)
    return logs


def _is_chatter(log: Sequence[Event]) -> bool:
    return 2 * sum(event.of_the_bmc for event in log) > len(log)


def log_baseline(events: Sequence[Event]) -> dict[str, Any]:
    """Small enough to journal. Landmarks, a log's first and last entries, show if it is emptied."""
    return {
        "critical": [_digest(event.key) for event in events if event.severity == "critical"],
        "clearings": [_digest(event.key) for event in events if _CLEARED.search(event.message)],
        "logs": {
            name: {
                "landmarks": list(map(_landmark, (*log[:_LANDMARKS], *log[-_LANDMARKS:]))),
                "entries": len(log),
                "is_chatter": _is_chatter(log),
            }
            for name, log in _by_log(events).items()
        },
    }


def new_critical(baseline: Mapping[str, Any], events: Iterable[Event]) -> list[Event]:
    """By comparing entries, since a BMC's clock cannot be trusted."""
    known = set(baseline["critical"])
    return [e for e in events if e.severity == "critical" and _digest(e.key) not in known]


def change_of(event: Event) -> Change:
    return Change(re.sub(r"\d+", "#", event.message), event.message)


def emptied_logs(baseline: Mapping[str, Any], events: Sequence[Event]) -> list[str]:
    """The logs that may have lost an entry about the hardware since the baseline."""
    if "logs" not in baseline:  # an older run's, with landmarks for all logs as one
        marks = set(baseline["landmarks"])
        return [""] if marks and marks.isdisjoint(_digest(e.key) for e in events) else []
    logs, known = _by_log(events), set(baseline["clearings"])
    emptied = [e.log for e in events if _CLEARED.search(e.message) and _digest(e.key) not in known]
    for name, old in baseline["logs"].items():
        log = logs.get(name, [])
        # Our own polling can turn over a short log of logins.
        turned_over = old["is_chatter"] and _is_chatter(log) and len(log) >= old["entries"]
        if not turned_over and set(old["landmarks"]).isdisjoint(map(_landmark, log)):
            emptied.append(name)
    return list(dict.fromkeys(emptied))


def is_of_the_air(change: Change) -> bool:
    rank = inlet_rank(change.words)
    return rank is not None and rank <= OWN_INLET and "fan" not in change.words.lower()
