"""Joins a rank to a torch.distributed job: NCCL on GPUs, gloo on a processor."""

from __future__ import annotations

import os
import socket
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from pytest_burnin.formats.nccl_log import telling_lines
from pytest_burnin.launch.messages import Message
from pytest_burnin.workloads.reporter import Reporter

_NO_TIMEOUT = timedelta(days=1)  # the agent has the deadline; torch's would abort a good rank
# Nothing leaves the server.
_WITHIN_A_SERVER = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
}


def join_within_a_server(device: str, rank: int, ranks: int, meeting_file: str) -> None:
    os.environ.update(_WITHIN_A_SERVER)
    _start(device, rank, ranks, dist.FileStore(meeting_file, ranks))  # type: ignore[attr-defined]


def join(job: Message, device: str, rank: int, scratch: str, report: Reporter) -> None:
    report.start_pulse()
    with report.in_collective():
        if not (place := job["meeting_place"]):
            join_within_a_server(device, rank, job["ranks"], os.path.join(scratch, job["name"]))
            return
        # Left to itself, the store would listen on every interface.
        listener = None if rank else socket.create_server(tuple(place), backlog=job["ranks"])
        store = dist.TCPStore(  # type: ignore[attr-defined]
            place[0],
            place[1],
            world_size=job["ranks"],
            is_master=not rank,
            timeout=_NO_TIMEOUT,
            master_listen_fd=listener.detach() if listener else None,
        )
        _start(device, rank, job["ranks"], store)


def transport() -> dict[str, str | None]:
    """What this rank's NCCL log says of it. gloo has none."""
    if dist.get_backend() != "nccl":
        return {"nccl_log": None}
    log = Path(os.environ["NCCL_DEBUG_FILE"])
    return {"nccl_log": telling_lines(log.read_text(errors="replace")) if log.exists() else ""}


def _start(device: str, rank: int, ranks: int, store: object) -> None:
    dist.init_process_group(
        "nccl" if torch.device(device).type == "cuda" else "gloo",
        store=store,  # type: ignore[arg-type]
        rank=rank,
        world_size=ranks,
        timeout=_NO_TIMEOUT,
    )
