"""Samples a GPU or answers one question, in a process that is abandoned if the driver hangs."""

from __future__ import annotations

import ctypes
import os
import threading

from pytest_burnin.launch.messages import Message, Parent
from pytest_burnin.nvidia.nvml import identity, sampler, snapshot


def _start_cuda() -> Message:
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    return {"status": ctypes.CDLL("libcuda.so.1").cuInit(0)}


def _answer_snapshots(parent: Parent) -> None:
    """Beside the sampling, which spends its time waiting for Xids. NVML is thread-safe."""
    while request := parent.receive():
        parent.send({"event": "snapshot", "snapshot": snapshot.snapshot(request["snapshot"])})


def main() -> None:
    parent = Parent()
    request = parent.receive() or {}
    if "follow" in request:
        threading.Thread(target=_answer_snapshots, args=[parent], daemon=True).start()
        for message in sampler.follow(request["follow"], request["interval"]):
            parent.send(message)
    elif "snapshot" in request:
        parent.send(snapshot.snapshot(request["snapshot"]))
    elif "listen" in request:
        parent.send(sampler.try_listening(request["listen"]))
    elif "start_cuda" in request:
        parent.send(_start_cuda())
    elif request:
        parent.send(identity.discover())


if __name__ == "__main__":
    main()
