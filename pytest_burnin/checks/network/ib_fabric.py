"""The InfiniBand fabrics that the rails are on, each read through one server's port."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from pytest_burnin.checks.network.ib_links import Wires, merged
from pytest_burnin.checks.network.rails import Ports
from pytest_burnin.checks.network.setup_problems import UMAD_ACCESS
from pytest_burnin.diagnosis.hardware.port_counters import Counters
from pytest_burnin.diagnosis.hardware.topology import Rail, attachments
from pytest_burnin.formats import ibnetdiscover
from pytest_burnin.formats.ibnetdiscover import End, Topology
from pytest_burnin.formats.parser import excerpt
from pytest_burnin.launch.protocols.agent import Operations, SwitchCounters, SwitchPorts
from pytest_burnin.results.faults import Fault
from pytest_burnin.targets.group.fixtures import Group

_MOST_ASKED = 3  # servers, for each rail

_Reply = TypeVar("_Reply")


class Fabric:
    """With no InfiniBand rail it is empty, and asks nothing."""

    def __init__(self, group: Group, rails: Sequence[str], ports: Ports) -> None:
        self._group, self._ports = group, ports
        self.up = [
            (host, rail)
            for rail in rails
            for host, own in ports.items()
            if rail in own and own[rail]["kind"] == "infiniband" and own[rail]["up"]
        ]
        self.complaint = ""  # perfquery's last
        self._guids = {(host, rail): ports[host][rail]["port_guid"] for host, rail in self.up}
        self._subnets: list[tuple[Topology, list[Rail]]] = []  # with the ports that reach each
        self._reached: set[Rail] = set()
        problems = [problem for rail in rails if (problem := self._explore(rail))]
        whole = merged(topology for topology, _ in self._subnets)
        whole.problems.extend(dict.fromkeys(problems))
        self.wires = Wires(whole, self._guids)

    def _ask(self, via: Rail, how: Callable[[Operations, str, int], _Reply]) -> _Reply | Fault:
        """`how` is given the agent, and the device and number of the port."""
        server, port = self._group[via[0]], self._ports[via[0]][via[1]]
        return self._group.try_each(
            lambda s: how(s.access.connection.ask(), port["device"], port["port"]), [server]
        )[server]

    def _explore(self, rail: str) -> str | None:
        """Finds the subnets of its ports that no known one has, or says why it could not."""
        problem = None
        asked: set[Rail] = set()
        for via in self.up:
            if via[1] != rail or via in self._reached or via[0] not in self._group:
                continue
            if len(asked) == _MOST_ASKED:
                break
            asked.add(via)
            reply = self._ask(via, lambda agent, d, p: agent.discover_fabric(device=d, port=p))
            if isinstance(reply, Fault):
                problem = str(reply)
                continue
            self._group.evidence.text(f"ibnetdiscover-{via[0]}-{rail}.log", reply)
            topology = ibnetdiscover.parse(reply)
            if not topology.links:
                problem = f"on {via[0]} it said {excerpt(reply)!r}; {UMAD_ACCESS}"
                continue
            reaching = list(dict.fromkeys([via, *attachments(topology, self._guids)]))
            self._reached.update(reaching)
            if all(known.nodes.keys().isdisjoint(topology.nodes) for known, _ in self._subnets):
                self._subnets.append((topology, reaching))
        return None if asked <= self._reached else problem

    def _read(self, via: Rail, wanted: SwitchPorts) -> SwitchCounters | Fault:
        return self._ask(via, lambda a, d, p: a.switch_counters(device=d, port=p, wanted=wanted))

    def counters(self, ends: Collection[End]) -> dict[End, Counters]:
        """Of switches' ports, as this discovery has them. One that did not answer is absent."""
        found: dict[End, Counters] = {}
        for topology, reaching in self._subnets:
            own = [end for end in ends if end.lid and end.guid in topology.nodes]
            wanted = defaultdict(list)
            for end in own:
                wanted[str(end.lid)].append(end.port)
            servers = {host: (host, rail) for host, rail in reaching if host in self._group}
            for via in list(servers.values())[:_MOST_ASKED] if own else ():
                if isinstance(reply := self._read(via, wanted), Fault):
                    self.complaint = str(reply)
                    continue
                read, self.complaint = reply["counters"], reply["complaint"]
                found |= {end: each for end in own if (each := read.get(f"{end.lid}/{end.port}"))}
                if read:
                    break
        return found
