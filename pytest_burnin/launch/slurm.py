"""Reaches a node through Slurm's `srun`, inside an allocation or outside one."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from pytest_burnin.launch.launcher import Launcher
from pytest_burnin.results.faults import CannotJudge

_ASK_SECONDS = 60
_QUEUE_SECONDS = 30
_UNUSABLE = re.compile(r"drain|drng|down|fail|inval|future|unk|\*")


class _Node(NamedTuple):
    state: str
    gpus: int
    reason: str


class SlurmLauncher(Launcher):
    is_remote = True

    def __init__(self, python: str, placement: dict[str, str], options: Sequence[str]) -> None:
        """`placement` holds srun's long options for a new job, such as `partition`."""
        super().__init__(python)
        self._placement = placement
        self._options = options
        self._nodes = _nodes(placement.get("partition"))
        self._allocated: set[str] | None = None
        if os.environ.get("SLURM_JOB_ID"):
            names = os.environ.get("SLURM_JOB_NODELIST", "")
            self._allocated = set(_ask("scontrol", "show", "hostnames", names).split())
        self.shares_hosts = self._allocated is not None  # a job of its own takes the node whole

    def obstacle(self, host: str) -> str | None:
        if self._allocated is not None:
            return None if host in self._allocated else "it is not in this Slurm allocation"
        if not (node := self._nodes.get(host)):
            partition = self._placement.get("partition")
            return "Slurm has no such node" + (f" in partition {partition}" if partition else "")
        if _UNUSABLE.search(node.state):
            return (
                f"Slurm has it as {node.state} ({node.reason}), and would queue for ever; "
                "resume it, inside a reservation to keep others off, or use the ssh launcher"
            )
        return None

    def command(self, host: str, argv: Sequence[str]) -> list[str]:
        step = ["--nodes=1", "--ntasks=1", f"--nodelist={host}", "--cpu-bind=none", "--quiet"]
        step += ["--job-name=burnin", "--mem=0"]
        if self._allocated is not None:
            step += ["--overlap", "--whole"]
        else:
            step += ["--exclusive", f"--immediate={_QUEUE_SECONDS}"]
            step += [f"--{name}={value}" for name, value in self._placement.items()]
            if (node := self._nodes.get(host)) and node.gpus:
                step.append(f"--gres=gpu:{node.gpus}")
        return ["srun", *step, *self._options, *argv]


def _nodes(partition: str | None) -> dict[str, _Node]:
    which = f"--partition={partition}" if partition else "--all"
    nodes = {}
    for line in _ask("sinfo", "--Node", "--noheader", which, "--format=%N|%T|%G|%E").splitlines():
        name, state, resources, reason = [*line.split("|", 3), "", "", ""][:4]
        counts = re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)*(\d+)(?=$|[,(])", resources)
        nodes[name] = _Node(state, sum(map(int, counts)), reason)
    return nodes


def _ask(*argv: str) -> str:
    # SINFO_FORMAT and its like would change the answer.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SINFO_")}
    try:
        ran = subprocess.run(
            argv, capture_output=True, text=True, errors="replace", env=env, timeout=_ASK_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CannotJudge(f"Slurm cannot be asked: {error}", signature="launcher.broken") from None
    if ran.returncode:
        said = ran.stderr.strip().rpartition("\n")[2]
        raise CannotJudge(f"Slurm cannot be asked: {said}", signature="launcher.broken")
    return ran.stdout
