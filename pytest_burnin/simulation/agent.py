"""Answers a worker's requests for a modelled server. Looks and loads go to the real agent."""

from __future__ import annotations

from collections.abc import Callable

from pytest_burnin.agent.__main__ import Agent
from pytest_burnin.agent.snapshots import take_snapshot
from pytest_burnin.launch.messages import Message, Parent
from pytest_burnin.results.faults import CannotJudge
from pytest_burnin.simulation.catalogue import NOT_MODELLED, modelled
from pytest_burnin.simulation.commands import run_command
from pytest_burnin.simulation.hardware import host, ports
from pytest_burnin.simulation.hardware.server import ModelledServer
from pytest_burnin.simulation.stand_ins import stand_in_for_this_machine
from pytest_burnin.simulation.supervisor import ModelledSupervisor

# Sampling six hours every second would cost twenty times the CPU, and show the same.
_SAMPLES_IN_A_LOAD = 60
_LONGEST_INTERVAL_SECONDS = 20.0  # at L10, whose gates judge the samples most closely
_NO_SCRATCH = "/proc/simulated"  # no file can be there, so none is read or removed
# The run's time rides among its slowdown totals: they reach the next agent, and the highest wins.
_ELAPSED = "simulated seconds"


class ModelledAgent:
    def __init__(self, parent: Parent, model: Message, level: str | None) -> None:
        self.server = ModelledServer(model, level or "l10")
        stand_in_for_this_machine(self.server)
        self.supervisor = ModelledSupervisor(parent, self.server)
        self._real = Agent(self.supervisor, scratch=_NO_SCRATCH)
        self._orders: Message = {}  # the watch's, whose interval is set anew for each load
        self._shortest_interval = 0.0

    def serve(self, request: Message) -> Message:
        server, details = self.server, request["details"]
        if request["watch"] and not self._orders:
            self._start_the_watch(request["watch"])
        server.pass_time_until(request.get("elapsed", 0))  # others may have worked meanwhile
        operations: dict[str, Callable[[], Message]] = {
            "lock": dict,
            "discover": lambda: host.discover(
                server, details["processors"], details["with_driver"]
            ),
            "survey": lambda: (
                take_snapshot(self.supervisor, details["gpus"], details["timeout"])
                | host.abilities()
            ),
            "hello": lambda: self._ask_the_real_agent("hello", {}) | {"hostname": server.host},
            "look_back": lambda: {"rebooted": False, "since": ""},  # no time passes between runs
            "clock": lambda: {"monotonic": server.clock.monotonic()},
            "meeting_place": lambda: {"interface": "eno1", "address": server.host, "port": 0},
            "nic_firmware": lambda: ports.nic_firmware(server),
            "ports": lambda: ports.read_ports(server),
            "traffic": lambda: ports.run_traffic(server, self.supervisor, **details),
            "start_cuda": lambda: {"status": 0},
            "available_memory": lambda: {"bytes": server.available_memory},
            "command": lambda: run_command(server, self.supervisor, details["argv"], self._pace),
            "look": lambda: self._with_the_time(self._ask_the_real_agent("look", details)),
            "load": lambda: self._load(details),
        }
        if (operation := request["operation"]) not in operations:
            raise CannotJudge(
                f"this server is simulated, and {operation!r} is not modelled",
                signature=NOT_MODELLED,
            )
        return operations[operation]()

    def _start_the_watch(self, orders: Message) -> None:
        self.server.pass_time_until(orders["events"]["slowed"].get(_ELAPSED, 0))
        self._orders, self._shortest_interval = orders, orders["interval"]
        self._pace(0)
        self._ask_the_real_agent("lock", {})

    def _load(self, details: Message) -> Message:
        workload, arguments = modelled(details["workload"]), details["arguments"]
        seconds = workload.seconds(arguments, len(details["devices"]))
        if workload.samples:
            self._sample_every(seconds / workload.samples)
        else:
            # An interval must see both halves of a power step, and must not look like a hang.
            step = 0.7 * arguments.get("step", _LONGEST_INTERVAL_SECONDS * 2)
            self._pace(seconds, min(step, 0.5 * (details["hang_after"] or details["timeout"])))
        if workload.is_a_soak:
            self.server.begin_to_soak()
        return self._with_the_time(self._ask_the_real_agent("load", details))

    def _pace(self, seconds: float, longest: float = _LONGEST_INTERVAL_SECONDS) -> None:
        self._sample_every(min(seconds / _SAMPLES_IN_A_LOAD, longest, _LONGEST_INTERVAL_SECONDS))

    def _sample_every(self, seconds: float) -> None:
        if self._orders:
            self._orders["interval"] = interval = max(seconds, self._shortest_interval)
            self.supervisor.sample_every(interval)

    def _ask_the_real_agent(self, operation: str, details: Message) -> Message:
        request = {"operation": operation, "details": details, "watch": self._orders}
        return self._real.serve({**request, "locks": {}, "terms": {}})

    def _with_the_time(self, reply: Message) -> Message:
        reply["events"]["slowed"][_ELAPSED] = self.server.clock.elapsed
        return reply
