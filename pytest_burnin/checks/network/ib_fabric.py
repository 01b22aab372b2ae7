"""The InfiniBand fabrics that the rails are on, each read through one server's port."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from pytest_burnin.checks.network.ib_links import Wires, merged
from pytest_burnin.checks.network.rails import Ports
from pytest_burnin.checks.network.setup_problems import UMAD_ACCESS
from pytest_burnin.diagnosis.hardware.port_counters import Counters
from pytest_burnin.diagnosis.hardware.topology import Rail, attachments
from pytest_burnin.formats import ibnetdiscover
from pytest_burnin.formats.ibnetdiscover import End, Topology
from pytest_burnin.formats.parser import excerpt
from pytest_burnin.launch.messages import Message
from pytest_burnin.results.faults import Fault
from pytest_burnin.targets.group.fixtures import Group

_MOST_ASKED = 3  # servers, for each rail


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

    def _ask(self, via: Rail, operation: str, **details: object) -> Message | Fault:
        host, rail = via
        port = self._ports[host][rail]
        details |= {"device": port["device"], "port": port["port"]}
        server = self._group[host]
        answers = self._group.try_each(
            lambda s: s.access.connection.call(operation, details), [server]
        )
        return answers[server]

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
            if isinstance(reply := self._ask(via, "discover_fabric"), Fault):
                problem = str(reply)
                continue
            self._group.evidence.text(f"ibnetdiscover-{via[0]}-{rail}.log", reply["text"])
            topology = ibnetdiscover.parse(reply["text"])
            if not topology.links:
                problem = f"on {via[0]} it said {excerpt(reply['text'])!r}; {UMAD_ACCESS}"
                continue
            reaching = list(dict.fromkeys([via, *attachments(topology, self._guids)]))
            self._reached.update(reaching)
            if all(known.nodes.keys().isdisjoint(topology.nodes) for known, _ in self._subnets):
                self._subnets.append((topology, reaching))
        return None if asked <= self._reached else problem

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
                if isinstance(reply := self._ask(via, "switch_counters", wanted=wanted), Fault):
                    self.complaint = str(reply)
                    continue
                read, self.complaint = reply["counters"], reply["complaint"]
                found |= {end: each for end in own if (each := read.get(f"{end.lid}/{end.port}"))}
                if read:
                    break
        return found
