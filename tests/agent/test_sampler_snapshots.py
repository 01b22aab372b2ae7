"""A snapshot comes from the GPU's sampler, and from a new probe if that does not answer."""

import contextlib
import shutil
import signal
import sys
from dataclasses import asdict

import pytest
from hardware import uuid

from pytest_burnin.diagnosis.telemetry.hardware_events import RunEvents
from pytest_burnin.launch.launcher import CommandLauncher
from pytest_burnin.spec.layer import Device
from pytest_burnin.targets.connection import Connection
from pytest_burnin.targets.server import discover


class Server:
    def __init__(self, machine, connection):
        self.machine, self.connection = machine, connection
        self.gpus = discover(connection, Device())["gpus"]
        connection.watch = {"gpus": self.gpus, "foreign": [], "condemning": [], "interval": 0.1}
        connection.watch |= {"probe_timeout": 60, "events": asdict(RunEvents())}
        self.replays(0)

    @property
    def samplers(self):
        return self.machine.processes("pytest_burnin.probes")

    def replays(self, count, timeout=60):
        """What each GPU reads, or the signature of its fault, once the counter is at `count`."""
        self.machine.hardware.set(replays=count)
        details = {"gpus": self.gpus, "timeout": timeout, "with_history": False}
        found = self.connection.ask().look(**details)["snapshot"]["gpus"]
        assert list(found) == [uuid(0), uuid(1)]
        return [
            gpu["fault"]["signature"] if gpu["fault"] else gpu["counters"]["pcie_replays"]
            for gpu in found.values()
        ]


@pytest.fixture
def server(machine, nvml):
    machine.fit_gpus(shutil.copytree(nvml, machine.path / "driver"), 2)
    settings = [f"{name}={value}" for name, value in machine.env.items()]
    launcher = CommandLauncher(sys.executable, ["env", *settings])
    with contextlib.closing(Connection("g1", launcher)) as connection:
        yield Server(machine, connection)


def test_the_samplers_answer_afresh_and_no_probe_is_needed(server):
    (
        server.machine.path / "driver/libnvidia-ml.so.1"
    ).unlink()  # so a new process could read nothing
    assert [server.replays(count) for count in (3, 4)] == [[3, 3], [4, 4]]


def test_a_dead_or_frozen_sampler_gives_no_stale_reading(server):
    dead, frozen = server.samplers
    dead.kill()
    frozen.send_signal(signal.SIGSTOP)
    assert server.replays(5) == [5, 5]
    frozen.send_signal(signal.SIGCONT)  # and now it answers the old question
    assert [server.replays(count) for count in (6, 7)] == [[6, 6], [7, 7]]


def test_a_call_that_hangs_costs_that_gpu_alone_until_it_returns(server):
    server.machine.hardware.set({"hang_EccMode.1": 1})  # which only a snapshot makes
    assert server.replays(5, timeout=4) == [5, "driver.hung"]
    server.machine.hardware.set({"hang_EccMode.1": 0})
    assert server.replays(6) == [6, 6]


def test_an_agent_that_replaces_another_is_told_to_watch_again(server):
    server.connection.close()
    assert server.replays(5) == [5, 5]
    assert len(server.samplers) == 2
