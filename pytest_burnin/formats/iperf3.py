"""`iperf3 -J`, as the client prints it."""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass
from typing import Any

from pytest_burnin.formats.parser import at, excerpt


@dataclass(frozen=True)
class Transfer:
    """It has a rate or an error, never both."""

    gbit: float | None = None  # as received: the sender also counts what is still in its buffers
    error: str | None = None


def parse(text: str) -> Transfer:
    start = re.search(r"^\{", text, re.MULTILINE)  # warnings may come before and after
    if not start:
        return Transfer(error=excerpt(text) or "iperf3 printed nothing")
    try:
        document, _ = json.JSONDecoder().raw_decode(text, start.start())
    except (ValueError, RecursionError):
        return Transfer(error="iperf3's report is cut short or damaged")
    # An interrupted run reports a rate too, and some versions exit with 0 after an error.
    if "error" in document:
        return Transfer(error=excerpt(str(document["error"])) or "iperf3 failed")
    received = at(document, "end", "sum_received")
    rate, seconds = (_number(at(received, key)) for key in ("bits_per_second", "seconds"))
    if rate is None or not seconds:
        return Transfer(error="iperf3 did not say what was received")
    return Transfer(rate / 1e9)


def _number(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < math.inf else None
