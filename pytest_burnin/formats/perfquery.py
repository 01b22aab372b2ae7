"""`perfquery`, under the names and in the units that the kernel gives the same counters."""

from __future__ import annotations

import re

BYTES_PER_WORD = 4  # port_xmit_data and port_rcv_data count words

_HEADER = re.compile(r"# Port (extended )?counters: Lid (\d{1,5})\b.* port (\d{1,3})\b")
_FIELD = re.compile(r"(\w+):\.*(.*)")
_NAMES = {
    "SymbolErrorCounter": "symbol_error",
    "LinkErrorRecoveryCounter": "link_error_recovery",
    "LinkDownedCounter": "link_downed",
    "PortRcvErrors": "port_rcv_errors",
    "PortRcvRemotePhysicalErrors": "port_rcv_remote_physical_errors",
    "PortRcvSwitchRelayErrors": "port_rcv_switch_relay_errors",
    "PortXmitDiscards": "port_xmit_discards",
    "PortXmitConstraintErrors": "port_xmit_constraint_errors",
    "PortRcvConstraintErrors": "port_rcv_constraint_errors",
    "LocalLinkIntegrityErrors": "local_link_integrity_errors",
    "ExcessiveBufferOverrunErrors": "excessive_buffer_overrun_errors",
    "VL15Dropped": "VL15_dropped",
    "PortXmitData": "port_xmit_data",
    "PortRcvData": "port_rcv_data",
    "PortXmitPkts": "port_xmit_packets",
    "PortRcvPkts": "port_rcv_packets",
    "PortXmitWait": "port_xmit_wait",
    "PortUnicastXmitPkts": "unicast_xmit_packets",
    "PortUnicastRcvPkts": "unicast_rcv_packets",
    "PortMulticastXmitPkts": "multicast_xmit_packets",
    "PortMulticastRcvPkts": "multicast_rcv_packets",
}

_ByPort = dict[tuple[int, int], dict[str, int | None]]


def parse(text: str) -> _ByPort:
    """Counters by (LID, port), from any number of runs. A port that did not answer is absent.

    Where a port was read both ways, the 64-bit counters of -x replace the narrow ones.
    """
    plain: _ByPort = {}
    extended: _ByPort = {}
    counters: dict[str, int | None] | None = None
    # What follows the last newline may be a number cut short.
    for line in map(str.strip, text.split("\n")[:-1]):
        if header := _HEADER.match(line):
            counters = {}
            (extended if header[1] else plain)[int(header[2]), int(header[3])] = counters
        elif line.startswith("#"):
            counters = None
        elif counters is not None and (field := _FIELD.fullmatch(line)) and field[1] in _NAMES:
            value = int(field[2]) if re.fullmatch(r"[0-9]{1,20}", field[2]) else None
            counters.setdefault(_NAMES[field[1]], value)
    return {port: plain.get(port, {}) | extended.get(port, {}) for port in plain | extended}
