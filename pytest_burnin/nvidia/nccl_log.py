"""NCCL's log: its warnings, and at NCCL_DEBUG=INFO which way it sent its data."""

from __future__ import annotations

import re
from typing import Any, Literal, NamedTuple

from pytest_burnin.formats.parser import Parser, compiled

Way = Literal["rdma", "tcp", "nvlink"]

_NETWORK = re.compile(r"NCCL INFO Using network ([^\r\n]{1,60})")
_PROVIDER = re.compile(r"NET/OFI Selected [Pp]rovider is ([\w;]{1,40})")
_CHANNEL = re.compile(r" via NET/([^/\r\n]{1,60})")
# NCCL counts an NVLink domain as one node. NVLS, its choice in a full rack, logs no channel.
_NODES = re.compile(r" nNodes (\d{1,9}) localRanks \d{1,9} localRank \d{1,9} MNNVL (\d)")
_OVER_MNNVL = " via P2P/MNNVL"
_SOCKETS = re.compile(r"socket|\btcp|\budp", re.IGNORECASE)

_WARN = r"(?:(?<![\w.-])(?P<host>[\w.-]{1,64}):\d{1,9}:\d{1,9} .{0,200}?)?NCCL WARN "
_PORT = r"NET/IB ?: (?:(?P<port>\w{1,30}:\d{1,3}) )?"


class NcclLog(Parser):
    kind = "nccl-log"
    cues = ("NCCL INFO", "NCCL WARN", "NCCL error", "Watchdog caught", "Error: ")
    own_line = re.compile("NCCL (INFO|WARN)")
    troubles = compiled(
        {
            # What a subnet manager's sweep sets off, and what NCCL goes on without.
            "nccl.remark": rf"{_WARN}.{{0,100}}?(event ?: (port active|client rereg|[GL]ID |P_Key"
            r"|SM change|communication est|last WQE)|being ignored|Ignoring SHM"
            r"|, ignoring|defaulting to|network instead)",
            "nccl.port": rf"{_WARN}{_PORT}(Got (non-fatal )?async( error)?|async fatal) event",
            "nccl.transfer": rf"{_WARN}NET/IB.{{0,9}}?Got completion"
            r"(.{0,400}? hca (?P<hca>\w{1,30}))?",
            "nccl.warning": _WARN,
            "nccl.died": r"Watchdog caught collective operation timeout|NCCL error in"
            r"|nccl(System|Internal|Remote|UnhandledCuda)Error: ",
        }
    )

    def feed(self, line: str) -> None:
        if "NCCL INFO" in line:
            self.recognised = True
        if any(cue in line for cue in self.cues[1:]):
            self.complains(line)

    def facts(self) -> dict[str, Any]:
        return {"warned": bool(self.complaints)}


class Transport(NamedTuple):
    way: Way | None  # None: the log does not say
    name: str


def transport_in(log: str) -> Transport:
    """Of one server's ranks. A network that was opened and never used does not count."""
    used = sorted(set(_CHANNEL.findall(log)))
    if not used and _is_one_nvlink_domain(log):
        return Transport("nvlink", "multi-node NVLink")
    if not (names := used or sorted({name.strip() for name in _NETWORK.findall(log)})):
        return Transport(None, "not named in NCCL's log")
    name = ", ".join([*names, *sorted(set(_PROVIDER.findall(log)))])
    if _SOCKETS.search(name):
        return Transport("tcp", name)
    return Transport("rdma", name + (" with GPUDirect" if "/GDRDMA" in log else ""))


def _is_one_nvlink_domain(log: str) -> bool:
    """A channel over NVLink shows only that some peers share one."""
    if nodes := set(_NODES.findall(log)):
        return nodes == {("1", "1")}
    return _OVER_MNNVL in log


def telling_lines(log: str) -> str:
    """As little of it as gives the same `transport_in`."""
    patterns = (_NETWORK, _PROVIDER, _CHANNEL, _NODES, re.compile(f"{_OVER_MNNVL}|/GDRDMA"))
    return "\n".join(sorted({match[0] for each in patterns for match in each.finditer(log)}))
