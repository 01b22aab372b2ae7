"""Stand-ins for the agent's children. They send the same messages, and are no real processes."""

from __future__ import annotations

import math
import signal
from collections import deque
from collections.abc import Callable, Mapping

from pytest_burnin.diagnosis.crashes.crash_cause import Ending
from pytest_burnin.launch.child import Child
from pytest_burnin.launch.messages import Heard, Sent
from pytest_burnin.launch.protocols.probe import FromSampler, ToProbe
from pytest_burnin.launch.protocols.workload import FromWorkload, RankOrders, ToWorkload
from pytest_burnin.results.plain import fields_of
from pytest_burnin.simulation.catalogue import modelled
from pytest_burnin.simulation.hardware import nvml
from pytest_burnin.simulation.hardware.gpu import IDLE
from pytest_burnin.simulation.hardware.server import SimulatedServer
from pytest_burnin.simulation.job import CudaError, Job, NcclError, Steps
from pytest_burnin.simulation.peers import JobPeers


class _Process(Child[Sent, Heard]):
    def __init__(self, server: SimulatedServer) -> None:
        self.pid = 0
        self.messages = deque()
        self._server = server
        self._log = bytearray()
        self._status: int | None = None

    @property
    def returncode(self) -> int | None:
        return self._status

    def signal(self, number: int) -> None:
        self.kill()

    def kill(self) -> None:
        self.messages.clear()
        if self._status is None:
            self._status = -signal.SIGKILL


class Sampler(_Process[ToProbe, FromSampler]):
    def send(self, message: ToProbe) -> None:
        if message["topic"] == "follow":
            self._gpu = self._server.gpus[message["gpu"]["uuid"]]
            self.sample()
        else:
            self.messages.append({"event": "snapshot", "snapshot": nvml.snapshot(self._gpu)})

    def sample(self) -> None:
        self.messages.append(nvml.sample(self._gpu))


class Workload(_Process[ToWorkload, FromWorkload]):
    def __init__(
        self, server: SimulatedServer, env: Mapping[str, str], peers: Callable[[], JobPeers]
    ) -> None:
        super().__init__(server)
        self._peers = peers
        self.due = math.inf  # the latest time at which it must be resumed
        self._gpu = server.gpus.get(env["BURNIN_DEVICE"])
        self._visible = [server.gpus[u] for u in env["CUDA_VISIBLE_DEVICES"].split(",") if u]
        self._request: RankOrders
        self._steps: Steps[object] | None = None

    def send(self, message: ToWorkload) -> None:
        """First its request, and then the word to go."""
        if "at" not in message:
            self._request = message
            self.messages.append({"event": "ready"})
            return
        request = self._request
        job = Job(self._server, self._gpu, self._visible, request, self._say, self._peers())
        self._steps = modelled(request["workload"]).run(job, **request["arguments"])
        self.resume()

    def resume(self) -> None:
        if not self._steps:
            return
        try:
            self.due = next(self._steps)
        except StopIteration as stop:
            self._end(Ending("returned", value=stop.value))
        except CudaError as error:
            self._end(Ending.raised(f"AcceleratorError: CUDA error: {error}"))
        except NcclError as error:
            self._end(Ending.raised(f"DistBackendError: NCCL error: {error}"))

    def kill(self) -> None:
        super().kill()
        self._steps, self.due = None, math.inf
        if self._gpu:
            self._gpu.draw, self._gpu.is_crowded = IDLE, False

    def _say(self, message: FromWorkload) -> None:
        self.messages.append(message)
        if message["event"] == "fault":
            self._log += f"{message['message']}\n".encode()

    def _end(self, ending: Ending) -> None:
        unread, self._status = list(self.messages), 0
        self.kill()
        self.messages.extend([*unread, {"event": "ended", "ending": fields_of(ending)}])
