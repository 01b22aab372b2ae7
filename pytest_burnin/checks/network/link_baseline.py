"""What the end of the level must know of its start. It reaches a resumed run."""

from __future__ import annotations

from typing import Any

from pytest_burnin.checks.network.link_table import LinkTable
from pytest_burnin.launch.messages import Message
from pytest_burnin.results.faults import Fault, NotApplicable
from pytest_burnin.targets.checkpoint import unpack
from pytest_burnin.targets.group.fixtures import Group

_KEY = "links"


class LinkBaseline:
    def __init__(self, group: Group) -> None:
        if group.is_a_lone_server:
            raise NotApplicable("a lone server has no east-west links")
        self._group = group
        data = group.notes.read(_KEY, {})
        self._data = unpack(data) if isinstance(data, str) else data  # format 1 packed it twice
        self.rails: list[str] = self._data.setdefault("rails", [])
        # By host: its boot, and for each rail the time, the rate and the counters.
        self.servers: dict[str, Any] = self._data.setdefault("servers", {})
        # By link: its ends, its server if it has one, the time, and its switch ports' counters.
        self.wires: dict[str, Any] = self._data.setdefault("wires", {})
        self.fabric: dict[str, Any] = self._data.setdefault("fabric", {})
        self.table = LinkTable(self._data.setdefault("table", {}))

    def save(self) -> None:
        self._group.notes.leave(_KEY, self._data)
        self._group.save()


def read_ports(group: Group) -> dict[str, Message]:
    """By host. A server that cannot say what ports it has is set aside."""
    read = {}
    for server, reply in group.try_each(lambda s: s.access.connection.ask().ports()).items():
        if isinstance(reply, Fault):
            group.set_aside(server, reply.findings)
        else:
            read[server.name] = reply
    return read
