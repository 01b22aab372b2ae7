"""Answers one question about the GPUs, in a process that can be abandoned if the driver hangs."""

from __future__ import annotations

import ctypes
import os

from pytest_burnin.launch.messages import Message, Parent
from pytest_burnin.nvidia.nvml import identity, sampler, snapshot


def _start_cuda() -> Message:
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    return {"status": ctypes.CDLL("libcuda.so.1").cuInit(0)}


def main() -> None:
    parent = Parent()
    request = parent.receive() or {}
    if "follow" in request:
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
