"""Answers one question about the GPUs, in a process that can be abandoned if the driver hangs."""

from __future__ import annotations

from pytest_burnin.launch.messages import Parent
from pytest_burnin.probes import nvml


def main() -> None:
    parent = Parent()
    if request := parent.receive():
        parent.send(nvml.snapshot(request["uuid"]) if "uuid" in request else nvml.discover())


if __name__ == "__main__":
    main()
