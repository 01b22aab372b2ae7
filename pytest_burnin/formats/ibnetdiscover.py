"""`ibnetdiscover`: the nodes of an InfiniBand fabric, and the links between them."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Literal

from pytest_burnin.formats.parser import excerpt

Kind = Literal["switch", "adapter", "router", "aggregation"]

# As the kernel counts them in a port's `rate`.
LANE_GBIT = {
    "SDR": 2.5,
    "DDR": 5.0,
    "QDR": 10.0,
    "FDR10": 10.0,
    "FDR": 14.0,
    "EDR": 25.0,
    "HDR": 50.0,
    "NDR": 100.0,
    "XDR": 200.0,
}
_KINDS: dict[str, Kind] = {"S": "switch", "H": "adapter", "R": "router"}
_ID = r'"(?P<kind>[SHR])-(?P<guid>[0-9a-f]{16})"'
_EXTERNAL = r"(?:\[ext \d+\])?"
# A description is not escaped, so it runs to the line's last quotation mark.
_NODE = re.compile(
    rf'(?:Switch|Ca|Rt)\s+(?P<ports>\d+) {_ID}\s*# "(?P<description>.*)"'
    r"(?: \w+ port 0 lid (?P<lid>\d+) lmc \d+| \(scp\))?"
)
_PORT = re.compile(
    rf"\[(?P<own_port>\d+)\]{_EXTERNAL}(?:\((?P<own_guid>[0-9a-f]+)\))?\s*"
    rf"{_ID}\[(?P<port>\d+)\]{_EXTERNAL}\s*(?:\((?P<port_guid>[0-9a-f]+)\)\s*)?"
    r'# (?:lid (?P<own_lid>\d+) lmc \d+ )?"(?P<description>.*)" lid (?P<lid>\d+) '
    r'(?:(?P<width>\d+)x|\?\?)(?P<speed>[^\s"]+)(?: [^"]*)?'
)
_OURS = re.compile(r'\[\d+\]|(Switch|Ca|Rt|\?\?\?)\s+\d+ "')
_COMPLAINT = re.compile(r"ibwarn|ibpanic|iberror|\.c:\d+;")
_LONGEST_LINE = 1000


@dataclass(frozen=True)
class Node:
    kind: Kind  # an aggregation node is SHARP's, inside a switch, and has no cable
    guid: str
    description: str
    ports: int | None = None  # None: it has no record, and is known only as a neighbour


@dataclass(frozen=True)
class End:
    kind: Kind
    guid: str  # the node's
    port: int
    description: str = field(compare=False)
    port_guid: str | None = field(compare=False)  # None on a switch
    lid: int | None = field(compare=False)  # None until a subnet manager gives one

    def __str__(self) -> str:
        return f"{self.description} ({self.guid}) port {self.port}"


@dataclass(frozen=True)
class Link:
    """Equal to the same link in another listing, whatever its speed there."""

    a: End  # the adapter, if there is one
    b: End
    width: int | None = field(compare=False)  # lanes; a split NDR port has two
    speed: str | None = field(compare=False)

    @property
    def gbit(self) -> float | None:
        return self.width * LANE_GBIT[self.speed] if self.width and self.speed else None

    def __str__(self) -> str:
        return f"{self.a} to {self.b}"


@dataclass(frozen=True)
class Topology:
    nodes: dict[str, Node]  # by GUID
    links: list[Link]
    problems: list[str]  # why a link that is not listed might still be there

    @property
    def whole(self) -> bool:
        return not self.problems


def guid(written: str | None) -> str | None:
    """As 0x and 16 digits, from the forms of sysfs and the tools. None if it is not one."""
    digits = (written or "").strip().lower().removeprefix("0x").replace(":", "")
    valid = re.fullmatch(r"[0-9a-f]{1,16}", digits) and int(digits, 16)
    return f"0x{digits:0>16}" if valid else None


def parse(text: str) -> Topology:
    """Give it standard error too: a node that did not answer is mentioned only there."""
    nodes: dict[str, Node] = {}
    links: dict[Link, Link] = {}
    sightings: Counter[Link] = Counter()
    problems = []
    owner, owner_lid = None, None
    for line in re.split(r"[\r\n]", text):
        line = line.strip()[:_LONGEST_LINE]
        if match := _NODE.fullmatch(line):
            owner = replace(_node(match), ports=int(match["ports"]))
            nodes[owner.guid], owner_lid = owner, match["lid"]
        elif owner and (match := _PORT.fullmatch(line)):
            peer = _node(match)
            nodes.setdefault(peer.guid, peer)
            near = _end(owner, match["own_port"], match["own_guid"], match["own_lid"] or owner_lid)
            far = _end(peer, match["port"], match["port_guid"], match["lid"])
            a, b = sorted((near, far), key=lambda end: (end.kind == "switch", end.guid, end.port))
            speed = match["speed"] if match["speed"] in LANE_GBIT else None
            link = Link(a, b, int(match["width"] or 0) or None, speed)
            # The ends are read at different moments. Believe the worse.
            links[link] = min(links.get(link, link), link, key=lambda each: each.gbit or 0)
            sightings[link] += 1
        elif _OURS.match(line):
            problems.append(f"a line could not be read: {excerpt(line)}")
            owner = owner if line.startswith("[") else None
        elif _COMPLAINT.search(line):
            problems.append(excerpt(line))
        elif line.startswith("vendid="):
            owner = None
    if not links:
        problems.append("it lists no links")
    if lone := sum(count < 2 for count in sightings.values()):
        problems.append(f"it is cut short: {lone} of its links are listed from one end only")
    return Topology(nodes, list(links.values()), problems)


def _node(match: re.Match[str]) -> Node:
    kind = _KINDS[match["kind"]]
    if kind == "adapter" and "aggregation node" in match["description"].lower():
        kind = "aggregation"
    return Node(kind, f"0x{match['guid']}", match["description"])


def _end(node: Node, port: str, port_guid: str | None, lid: str | None) -> End:
    return End(
        node.kind, node.guid, int(port), node.description, guid(port_guid), int(lid or 0) or None
    )
