"""What a simulated workload works with."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TypeVar

from pytest_burnin.launch.protocols.workload import FromWorkload, JobOrders, RankOrders
from pytest_burnin.simulation.hardware.gpu import SimulatedGpu
from pytest_burnin.simulation.hardware.server import SimulatedServer
from pytest_burnin.simulation.peers import KILLED_BY, JobPeers

Result = TypeVar("Result")
# A workload yields the latest time at which it wants to go on, and is resumed at every tick.
Steps = Generator[float, None, Result]


class CudaError(Exception):
    pass


class NcclError(Exception):
    pass


class Job:
    """One device's part in a load."""

    def __init__(
        self,
        server: SimulatedServer,
        gpu: SimulatedGpu | None,
        visible: Sequence[SimulatedGpu],
        request: RankOrders,
        say: Callable[[FromWorkload], None],
        peers: JobPeers,
    ) -> None:
        """`gpu` is None for a process on the host."""
        self.server = server
        self.visible = visible
        self.seed = request["seed"]
        self.rank = request["rank"]
        self.ranks = request["ranks"]
        self.peers = peers
        self._orders = request["job"]
        self.on_the_host = gpu is None
        self._gpu = gpu
        self.say = say

    @property
    def gpu(self) -> SimulatedGpu:
        if self._gpu is None:
            raise CudaError("a simulated processor runs only the memory patterns")
        return self._gpu

    @property
    def orders(self) -> JobOrders:
        assert self._orders, "this workload runs only as a torch.distributed job"
        return self._orders

    @property
    def now(self) -> float:
        return self.server.clock.elapsed

    def work(
        self, seconds: float, draw: float, speed: Callable[[], float] | None = None, unit: str = ""
    ) -> Iterator[float]:
        """`draw` is a share of the power limit."""
        began, end = self.now, self.now + seconds
        if self._gpu:
            self._gpu.draw = draw
        while self.now < end:
            yield end
            yield from self._suffer(began)
            self.speed(speed() if speed else None, unit)

    def _suffer(self, began: float) -> Iterator[float]:
        for planted in self._gpu.planted if self._gpu else ():
            if planted.fault in KILLED_BY and began < planted.at <= self.now:
                raise CudaError(KILLED_BY[planted.fault])
        # Partners wait for a GPU that hangs, and so hang with it.
        while any(gpu.has("hang") for gpu in self.visible):
            yield math.inf

    def speed(self, value: float | None, unit: str) -> None:
        at = self.server.clock.monotonic()
        self.say({"event": "speed", "speed": value, "unit": unit, "at": at})

    def phase(self, name: str | None) -> None:
        self.say({"event": "phase", "name": name, "at": self.server.clock.monotonic()})
        if name:
            self.say({"event": "progress", "text": name})

    def fault(self, signature: str, message: str) -> None:
        self.say({"event": "fault", "signature": signature, "message": message})
