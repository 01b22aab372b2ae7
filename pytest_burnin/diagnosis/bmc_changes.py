"""What a load did to the supplies and the event log of each server, and whose fault that is."""

from __future__ import annotations

import hashlib
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pytest_burnin.formats.bmc import OWN_INLET, Event, inlet_rank
from pytest_burnin.results.widespread import is_most

_AT_ONCE_SECONDS = 60.0
_LANDMARKS = 3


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


def _digest(event: Event) -> str:
    return hashlib.sha256(event.key.encode(errors="replace")).hexdigest()[:16]


def log_baseline(events: Sequence[Event]) -> dict[str, list[str]]:
    """Small enough to journal. The landmarks, from both ends, show a log that was emptied."""
    return {
        "critical": [_digest(event) for event in events if event.severity == "critical"],
        "landmarks": [_digest(event) for event in (*events[:_LANDMARKS], *events[-_LANDMARKS:])],
    }


def new_critical(baseline: Mapping[str, list[str]], events: Iterable[Event]) -> list[Change]:
    """By comparing entries, since a BMC's clock cannot be trusted."""
    known = set(baseline["critical"])
    return [
        Change(re.sub(r"\d+", "#", event.message), event.message)
        for event in events
        if event.severity == "critical" and _digest(event) not in known
    ]


def was_emptied(baseline: Mapping[str, list[str]], events: Iterable[Event]) -> bool:
    landmarks = set(baseline["landmarks"])
    return bool(landmarks) and landmarks.isdisjoint(map(_digest, events))


def is_of_the_air(change: Change) -> bool:
    rank = inlet_rank(change.words)
    return rank is not None and rank <= OWN_INLET and "fan" not in change.words.lower()
