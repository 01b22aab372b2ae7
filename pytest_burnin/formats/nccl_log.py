"""Which way NCCL sent its data, from its log at NCCL_DEBUG=INFO."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

Way = Literal["rdma", "tcp", "nvlink"]

_NETWORK = re.compile(r"NCCL INFO Using network ([^\r\n]{1,60})")
_PROVIDER = re.compile(r"NET/OFI Selected [Pp]rovider is ([\w;]{1,40})")
_CHANNEL = re.compile(r" via NET/([^/\r\n]{1,60})")
_SOCKETS = re.compile(r"socket|\btcp|\budp", re.IGNORECASE)


class Transport(NamedTuple):
    way: Way | None  # None: the log does not say
    name: str


def transport_in(log: str) -> Transport:
    """Of one server's ranks. A network that was opened and never used does not count."""
    used = sorted(set(_CHANNEL.findall(log)))
    if not used and " via P2P/MNNVL" in log:
        return Transport("nvlink", "multi-node NVLink")
    if not (names := used or sorted({name.strip() for name in _NETWORK.findall(log)})):
        return Transport(None, "not named in NCCL's log")
    name = ", ".join([*names, *sorted(set(_PROVIDER.findall(log)))])
    if _SOCKETS.search(name):
        return Transport("tcp", name)
    return Transport("rdma", name + (" with GPUDirect" if "/GDRDMA" in log else ""))


def telling_lines(log: str) -> str:
    """As little of it as gives the same `transport_in`."""
    patterns = (_NETWORK, _PROVIDER, _CHANNEL, re.compile(" via P2P/MNNVL|/GDRDMA"))
    return "\n".join(sorted({match[0] for each in patterns for match in each.finditer(log)}))
