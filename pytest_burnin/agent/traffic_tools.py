"""The two tools that drive a port: their command lines, and what their output comes to."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Protocol

from pytest_burnin.agent.network import locate, meeting_place
from pytest_burnin.formats import iperf3
from pytest_burnin.formats.parser import excerpt
from pytest_burnin.formats.perftest import Perftest
from pytest_burnin.launch.messages import Message
from pytest_burnin.launch.protocols.agent import TrafficOrders
from pytest_burnin.probes.ports import nearest_gpu, rdma_readiness
from pytest_burnin.results.faults import CannotJudge

_GBIT_FOR_A_PROCESS = 12.5  # before 3.16, iperf3 has one thread for all its streams
_MOST_PROCESSES = 32
_LEAST_STREAMS = 4  # of each process
_LONG_ENOUGH_TO_OMIT = 5  # seconds; TCP's slow start is then left out
# perftest sets up its memory only once it has a partner, which then fails too.
_OWN_TROUBLE = re.compile(
    r".*(Couldn't (allocate|create|get context|init)|Failed to (create|init)|cu[A-Z]\w+.* fail"
    r"|Did not detect devices|Unable to find the Infiniband|Parser function|parameter error).*"
)
_NOTHING_ARRIVED = re.compile(r"Failed status 12\b")  # the transport ran out of retries


def own_trouble(printed: str) -> str | None:
    """The line that shows that this end could not start, whatever its partner did."""
    found = _OWN_TROUBLE.search(printed)
    return excerpt(found[0]) if found else None


def _option(name: str, value: int | None) -> list[str]:
    return [] if value is None else [f"{name}={value}"]


class Tool(Protocol):
    address: str  # where its listeners are reached
    processes: int
    memory: str  # why host memory is used on a server with GPUs; empty if it is not
    is_tied: bool  # whether its traffic can take only this port

    def listener(self, tcp_port: int) -> list[str]: ...

    def sender(self, address: str, tcp_port: int) -> list[str]: ...

    def rate(self, printed: str) -> float | str:
        """Gb/s, or what went wrong."""


class Iperf3:
    def __init__(self, port: Message, orders: TrafficOrders, options: str) -> None:
        if not port["address"]:
            raise CannotJudge(f"{port['netdev']} has no IP address, which iperf3 needs")
        self.address, self.memory = port["address"], ""
        self.processes = min(_MOST_PROCESSES, math.ceil(orders["gbit"] / _GBIT_FOR_A_PROCESS))
        self.is_tied = "--bind-dev" in options
        self._seconds = math.ceil(orders["seconds"])
        self._streams = max(_LEAST_STREAMS, math.ceil(port["flows"] / self.processes))
        self._marking = _option("--tos", orders["traffic_class"])
        self._common = [locate("iperf3"), "-J", "-i", "0", "-B", self.address]
        self._common += ["--bind-dev", port["netdev"]] if self.is_tied else []

    def listener(self, tcp_port: int) -> list[str]:
        return [*self._common, "-s", "-1", "-p", str(tcp_port)]

    def sender(self, address: str, tcp_port: int) -> list[str]:
        how = ["-t", str(self._seconds), "-P", str(self._streams), *self._marking]
        how += ["-Z", "--connect-timeout", "5000"]
        how += ["-O", "1"] if self._seconds >= _LONG_ENOUGH_TO_OMIT else []
        return [*self._common, "-c", address, "-p", str(tcp_port), *how]

    def rate(self, printed: str) -> float | str:
        transfer = iperf3.parse(printed)
        return str(transfer.error) if transfer.gbit is None else transfer.gbit


class WriteBandwidth:
    """Its two ends meet over TCP on the ranks' interface, since a rail may have no address."""

    def __init__(self, port: Message, orders: TrafficOrders, options: str) -> None:
        if port["kind"] == "roce" and port["gid_index"] is None:
            raise CannotJudge("it has no RoCE v2 GID; give its interface an address")
        self.address = meeting_place(orders["interface"])["address"]
        self.processes, self.is_tied = 1, True
        self._bind = ["--bind_source_ip", self.address] if "--bind_source_ip" in options else []
        self._common = [locate("ib_write_bw"), "-d", port["device"], "-i", str(port["port"])]
        self._common += ["-F", "--report_gbits", "-s", str(2**20), "-q", str(port["flows"])]
        self._common += ["-D", str(math.ceil(orders["seconds"]))]
        self._common += _option("--sl", orders["service_level"])
        if port["kind"] == "roce":  # only its packets have the header that holds the class
            self._common += _option("--tclass", orders["traffic_class"])
            self._common += ["-x", str(port["gid_index"])]
        self.memory = self._use_a_gpu(port, orders["gpus"], options) if orders["gpus"] else ""

    def _use_a_gpu(self, port: Message, gpus: list[Message], options: str) -> str:
        ready, nearest = rdma_readiness(), nearest_gpu(port, gpus)
        if "--use_cuda_bus_id" not in options:
            return "ib_write_bw was built without CUDA"
        if not ready["peermem"] and not (ready["dma_buf"] and "--use_cuda_dmabuf" in options):
            return "neither nvidia_peermem nor DMA-BUF can be used"
        if not nearest:
            return "no GPU is near the port"
        self._common += [f"--use_cuda_bus_id={g['pci']}" for g in gpus if g["uuid"] == nearest]
        self._common += [] if ready["peermem"] else ["--use_cuda_dmabuf"]
        return ""

    def listener(self, tcp_port: int) -> list[str]:
        return [*self._common, *self._bind, "-p", str(tcp_port)]

    def sender(self, address: str, tcp_port: int) -> list[str]:
        return [*self._common, "-p", str(tcp_port), address]

    def rate(self, printed: str) -> float | str:
        parser = Perftest()
        for line in printed.splitlines():
            parser.feed(line)
        gbit: float | None = parser.facts()["peak_average_gbit_per_s"]
        if gbit is not None and parser.complete:
            return gbit
        if _NOTHING_ARRIVED.search(printed):
            return 0.0
        return parser.failure or excerpt(printed.strip().rpartition("\n")[2]) or "no rate was given"


def tool_for(port: Message, orders: TrafficOrders, help_of: Callable[[str], str]) -> Tool:
    if port["kind"] == "ethernet":
        return Iperf3(port, orders, help_of("iperf3"))
    return WriteBandwidth(port, orders, help_of("ib_write_bw"))
