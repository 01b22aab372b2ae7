"""Serves one worker as the agent does, for the modelled server that its terms describe."""

from __future__ import annotations

import contextlib
from dataclasses import asdict

from pytest_burnin.agent.supervisor import WorkerGone
from pytest_burnin.launch.messages import Parent
from pytest_burnin.results.faults import Fault
from pytest_burnin.simulation.agent import ModelledAgent


def main() -> None:
    parent, agent = Parent(), None
    with contextlib.suppress(WorkerGone, KeyboardInterrupt):
        while request := parent.receive():
            if "operation" not in request:  # a word for one that has ended
                continue
            agent = agent or ModelledAgent(parent, request["terms"]["model"], request.get("level"))
            try:
                with agent.supervisor.operation():
                    reply = {"value": agent.serve(request)}
            except Fault as fault:
                reply = {"finding": asdict(fault.findings[0])}
            if "level" in request:
                agent.supervisor.emit({"event": "metered", **agent.server.take_meter_readings()})
            agent.supervisor.emit({"event": "reply", **reply})


if __name__ == "__main__":
    main()
