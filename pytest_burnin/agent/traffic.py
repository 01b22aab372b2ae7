"""One server's part in a wave of transfers. It may listen on some rails and send on others.

It says "listening", and is told "go" with where to send; it says "sent", and is told "stop".
"""

from __future__ import annotations

import contextlib
import os
import shlex
import socket
from collections.abc import Callable, Sequence
from functools import cache, partial

import psutil

from pytest_burnin.agent.network import help_of
from pytest_burnin.agent.supervisor import Supervisor
from pytest_burnin.agent.traffic_tools import Tool, own_trouble, tool_for
from pytest_burnin.formats.parser import excerpt
from pytest_burnin.launch.child import Child
from pytest_burnin.launch.messages import Message
from pytest_burnin.launch.protocols.agent import TrafficOrders
from pytest_burnin.nvidia.cuda import VISIBLE_GPUS
from pytest_burnin.probes import host, interfaces
from pytest_burnin.results.faults import CannotJudge

_START_SECONDS = 30.0
_ATTEMPTS = 3  # another process may take a free TCP port before the tool does
_CHARACTERS_KEPT = 2000


def _printed(child: Child) -> str:
    return f"{child.output.decode(errors='replace')}\n{child.log}"


def _has_socket(child: Child, status: str) -> bool:
    """Asked of the kernel, since the tools hold back their output when it goes to a pipe."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(child.pid)
        family = [process, *process.children(recursive=True)]
        return any(c.status == status for each in family for c in each.net_connections("tcp"))
    return False


def _free_ports(address: str, count: int) -> list[int]:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.socket(family)) for _ in range(count)]
        for each in held:
            each.bind((address, 0))
        return [each.getsockname()[1] for each in held]


class _End:
    """The processes on one port."""

    def __init__(
        self, supervisor: Supervisor, port: Message, tool: Callable[[Message], Tool]
    ) -> None:
        self._supervisor, self._port = supervisor, port
        self.children: list[Child] = []
        self.tcp_ports: list[int] = []
        self.tool: Tool | None = None
        self.trouble: str | None = None  # of this end's own
        self.connected = False
        self._command = ""
        try:
            self.tool = tool(port)
        except CannotJudge as fault:
            self.trouble = str(fault)
        self._bytes_before = self._bytes()

    def _bytes(self) -> int:
        if not self.tool or self.tool.is_tied:
            return 0
        counters = interfaces.counters(self._port["netdev"])
        return (counters.get("tx_bytes") or 0) + (counters.get("rx_bytes") or 0)

    def _start(self, commands: Sequence[list[str]]) -> None:
        env = {key: value for key, value in os.environ.items() if key != VISIBLE_GPUS}
        cpus = host.numa_nodes().get(self._port["numa_node"], [])
        self._command = shlex.join(commands[0])
        try:
            self.children = [self._supervisor.start(c, env, cpus, speaks=False) for c in commands]
        except OSError as error:
            self.trouble = f"cannot run {commands[0][0]}: {error.strerror}"

    def listen(self) -> None:
        for child in self.children:
            child.kill()
        if self.tool and not self.trouble:
            try:
                self.tcp_ports = _free_ports(self.tool.address, self.tool.processes)
            except OSError as error:
                self.trouble = f"nothing can listen on {self.tool.address}: {error.strerror}"
            else:
                self._start([self.tool.listener(number) for number in self.tcp_ports])

    def send(self, address: str, tcp_ports: list[int]) -> None:
        if self.tool:
            self._start([self.tool.sender(address, number) for number in tcp_ports])

    @property
    def ended(self) -> list[Child]:
        return [child for child in self.children if child.returncode is not None]

    @property
    def is_listening(self) -> bool:
        return all(_has_socket(child, psutil.CONN_LISTEN) for child in self.children)

    def has_sent(self) -> bool:
        self.connected = self.connected or any(
            _has_socket(child, psutil.CONN_ESTABLISHED) for child in self.children
        )
        return self.ended == self.children

    def outcome(self) -> Message:
        """A sender's rate. Where no connection opened, a firewall is likelier than a cable."""
        if not self.tool or not self.children:
            return {}
        if self.ended != self.children:
            if self.connected:
                return {"gbit": 0.0, "remark": "it timed out"}
            return {"remark": "no connection opened in time"}
        rates = [self.tool.rate(_printed(child)) for child in self.children]
        if remark := next((rate for rate in rates if isinstance(rate, str)), None):
            return {"remark": remark}
        return {"gbit": sum(map(float, rates))}

    def report(self) -> Message:
        printed = "".join(map(_printed, self.children))
        is_tied = not self.tool or self.tool.is_tied
        return {
            "trouble": self.trouble or own_trouble(printed),
            "memory": self.tool.memory if self.tool else "",
            "bytes": None if is_tied else self._bytes() - self._bytes_before,
            "log": f"$ {self._command}\n{printed[-_CHARACTERS_KEPT:]}",
        }


def _start_listening(supervisor: Supervisor, ends: list[_End]) -> None:
    def have_settled() -> bool:
        ends[:] = [end for end in ends if not end.trouble and not end.is_listening]
        return all(end.ended for end in ends)

    for _ in range(_ATTEMPTS):
        for end in ends:
            end.listen()
        supervisor.wait_until(_START_SECONDS, have_settled)
    for end in ends:
        said = excerpt(_printed((end.ended or end.children)[0])) or "it printed nothing"
        end.trouble = f"its listener did not start: {said}"


def _hear(supervisor: Supervisor, seconds: float) -> Message:
    supervisor.wait_until(seconds, lambda: supervisor.told)
    if not supervisor.told:
        raise CannotJudge("the other servers kept it waiting", signature="links.no_partner")
    return supervisor.told.popleft()["shared"]


def run_traffic(
    supervisor: Supervisor, listen: Message, send: Message, orders: TrafficOrders
) -> Message:
    """`listen` and `send` hold ports by their rail."""
    tool = partial(tool_for, orders=orders, help_of=cache(partial(help_of, supervisor)))
    listeners = {rail: _End(supervisor, port, tool) for rail, port in listen.items()}
    senders = {rail: _End(supervisor, port, tool) for rail, port in send.items()}
    _start_listening(supervisor, list(listeners.values()))
    places = {
        rail: [end.tool.address, end.tcp_ports]
        for rail, end in listeners.items()
        if end.tool and not end.trouble
    }
    supervisor.emit({"event": "listening", "shared": places})
    for rail, place in _hear(supervisor, orders["patience"])["places"].items():
        senders[rail].send(*place)
    supervisor.wait_until(
        orders["timeout"], lambda: not [e for e in senders.values() if not e.has_sent()]
    )
    sent = {rail: end.outcome() | end.report() for rail, end in senders.items()}
    supervisor.emit({"event": "sent", "shared": {}})
    _hear(supervisor, orders["patience"])
    return {"send": sent, "listen": {rail: end.report() for rail, end in listeners.items()}}
