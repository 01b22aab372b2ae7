"""What one network port's counters say of the time between two readings."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from pytest_burnin.formats.perfquery import BYTES_PER_WORD
from pytest_burnin.results.faults import Finding
from pytest_burnin.results.numbers import brief_duration, counted, number

Counters = Mapping[str, int | None]

# The rule of thumb for InfiniBand's bit error rate of 1e-12, which on 32 Gb/s is 115 an hour.
# It is lenient for links with forward error correction, where a healthy count is zero.
ERRORS_PER_HOUR = 120.0


class _Rule(NamedTuple):
    signature: str
    noun: str
    sticks_at: int | None = None  # narrow counters stop at their maximum
    by_rate: bool = False


# Congestion (waits, discards, drops, RoCE's retries) and damage done upstream are not here,
# since neither is this link's fault.
_INFINIBAND = {
    "link_downed": _Rule("port.flap", "link loss event", 2**8 - 1),
    "link_error_recovery": _Rule("port.retrain", "retrain", 2**8 - 1),
    "local_link_integrity_errors": _Rule("port.integrity", "link integrity error", 2**4 - 1),
    "excessive_buffer_overrun_errors": _Rule("port.integrity", "buffer overrun", 2**4 - 1),
    "symbol_error": _Rule("port.errors", "symbol error", 2**16 - 1, by_rate=True),
    "port_rcv_errors": _Rule("port.errors", "receive error", 2**16 - 1, by_rate=True),
}
_ETHERNET = {
    "carrier_changes": _Rule("port.flap", "carrier change"),
    "rx_errors": _Rule("port.errors", "receive error", by_rate=True),
    "tx_errors": _Rule("port.errors", "transmit error", by_rate=True),
    "rx_crc_errors": _Rule("port.errors", "CRC error", by_rate=True),
}
# A RoCE port's wire is Ethernet, so zeros in its InfiniBand counters prove nothing.
_REQUIRED = {"infiniband": _INFINIBAND, "roce": _ETHERNET, "ethernet": _ETHERNET}
_FULL = (2**32 - 1, 2**64 - 1)


class Carried(NamedTuple):
    """Bytes. None where the counter was unreadable, cleared or full."""

    sent: int | None
    received: int | None


def port_findings(
    part: str,
    kind: str,
    before: Counters,
    after: Counters,
    seconds: float,
    errors_per_hour: float = ERRORS_PER_HOUR,
) -> list[Finding]:
    """Empty if it is proven clean. A switch's port is of the kind "infiniband"."""
    findings = []
    doubts: dict[str, list[str]] = {}
    # A reset to zero hides in an error counter that was zero, but not in the traffic.
    for name in _traffic(kind):
        if (rise := _rise(before, after, name)) is not None and rise < 0:
            doubts.setdefault("cleared", []).append(name)
    for name, rule in (_INFINIBAND | _ETHERNET).items():
        rise, required = _rise(before, after, name), name in _REQUIRED[kind]
        timed = 0 < seconds < math.inf
        # One stray error in a short window is not a rate.
        allowed = max(errors_per_hour * seconds / 3600, min(1, errors_per_hour))
        if rise and rise > 0 and (not rule.by_rate or (timed and rise > allowed)):
            said = f"{part} had {counted(rise, rule.noun)}"
            if rule.by_rate:
                said += f" in {brief_duration(seconds)}, which is {number(rise * 3600 / seconds)}"
                said += f" an hour against a limit of {number(errors_per_hour)}"
            advice = "check the cable and both of its ends"
            findings.append(Finding("fail", rule.signature, f"{said}; {advice}", [part]))
        elif not required:
            continue
        elif rise is None:
            doubts.setdefault("unreadable", []).append(name)
        elif rise < 0:
            doubts.setdefault("cleared", []).append(name)
        elif after[name] in (rule.sticks_at, *_FULL):
            doubts.setdefault("saturated", []).append(name)
        elif rise and not timed:
            doubts.setdefault("untimed", []).append(name)
    reasons = {
        "unreadable": "could not be read",
        "cleared": "went down, so something cleared the counters during the run",
        "saturated": "cannot count any higher; clear the counters and run again",
        "untimed": "rose over an unknown time",
    }
    for doubt, names in doubts.items():
        said = f"{part} is not proven: {', '.join(names)} {reasons[doubt]}"
        findings.append(Finding("error", f"port.counter_{doubt}", said, [part]))
    return findings


def judged_counters(counters: Counters) -> dict[str, int | None]:
    """Without those that no rule reads."""
    names = (*_INFINIBAND, *_ETHERNET, *_traffic("infiniband"), *_traffic("ethernet"))
    return {name: counters[name] for name in names if name in counters}


def error_rate(before: Counters, after: Counters, seconds: float) -> float:
    """An hour's worth of the commonest error. `port_findings` says whether it can be believed."""
    names = (name for name, rule in (_INFINIBAND | _ETHERNET).items() if rule.by_rate)
    most = max(0, *(_rise(before, after, name) or 0 for name in names))
    return most * 3600 / (seconds if most > 1 and seconds > 0 else max(seconds, 3600))


def bytes_carried(kind: str, before: Counters, after: Counters) -> Carried:
    def carried(name: str) -> int | None:
        rise = _rise(before, after, name)
        if rise is None or rise < 0 or before[name] in _FULL or after[name] in _FULL:
            return None
        return rise if kind == "ethernet" else rise * BYTES_PER_WORD

    return Carried(*map(carried, _traffic(kind)))


def _traffic(kind: str) -> tuple[str, str]:
    """RDMA bypasses the interface's own byte counts."""
    return ("tx_bytes", "rx_bytes") if kind == "ethernet" else ("port_xmit_data", "port_rcv_data")


def _rise(before: Counters, after: Counters, name: str) -> int | None:
    first, last = before.get(name), after.get(name)
    return None if first is None or last is None else last - first
