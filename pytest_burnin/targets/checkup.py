"""Looks at every server of an inventory at once, and loads none."""

from __future__ import annotations

import contextlib
import re
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from pytest_burnin import __version__
from pytest_burnin.diagnosis.readiness import Problem, odd_versions, problems_of, sudoers_lines
from pytest_burnin.launch.launcher import Launcher
from pytest_burnin.launch.messages import Message
from pytest_burnin.results.faults import Fault
from pytest_burnin.spec.detection import completed_device, detect_profile
from pytest_burnin.spec.layer import Device
from pytest_burnin.spec.profile import Profile
from pytest_burnin.targets.connection import Connection
from pytest_burnin.targets.server import discover, survey

_AT_ONCE = 64
_SECONDS_BETWEEN_CONNECTIONS = 0.05  # a jump host drops logins that come in a burst


class Checkup(NamedTuple):
    problems: dict[Problem, list[str]]  # the hosts that have each
    sudoers: dict[tuple[str, ...], list[str]]  # the hosts that need each set of lines


def check_up(hosts: Sequence[str], launcher: Launcher, profile: Profile | None) -> Checkup:
    """With no `profile`, each server's is detected."""
    turnstile = threading.Semaphore()

    def visit(host: str) -> Message | Problem:
        turnstile.acquire()
        threading.Timer(_SECONDS_BETWEEN_CONNECTIONS, turnstile.release).start()
        return _look_at(host, launcher, profile.device if profile else Device())

    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        answers = dict(zip(hosts, pool.map(visit, hosts), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)

    hosts_with, hosts_needing = defaultdict(list), defaultdict(list)
    fleet = {host: found for host, found in answers.items() if not isinstance(found, Problem)}
    detected: dict[object, Profile] = {}
    for host, found in answers.items():
        if isinstance(found, Problem):
            hosts_with[found].append(host)
            continue
        design = (
            *(gpu["name"] for gpu in found["gpus"]),
            len(found["on_bus"]),
            len(found["nvswitches"]),
        )
        if not profile and design not in detected:
            detected[design] = detect_profile(found).freeze()
        its = profile or detected[design]
        fitted = its.model_copy(update={"device": completed_device(its.device, found)})
        for problem in problems_of(found, fitted):
            hosts_with[problem].append(host)
        if lines := sudoers_lines(found, fitted):
            hosts_needing[lines].append(host)
    for host, problem in odd_versions(fleet, profile.firmware if profile else {}):
        hosts_with[problem].append(host)
    return Checkup(hosts_with, hosts_needing)


def _look_at(host: str, launcher: Launcher, device: Device) -> Message | Problem:
    if obstacle := launcher.obstacle(host):
        return Problem("server.unreachable", obstacle)
    with contextlib.closing(Connection(host, launcher)) as connection:
        try:
            found = discover(connection, device)
            if (version := found["software"]["pytest-burnin"]) != __version__:
                problem = f"it has pytest-burnin {version}; install {__version__}, as here"
                return Problem("setup.wrong_version", problem)
            return {**found, "survey": survey(connection, found)}
        except Fault as fault:
            return _unreachable(host, launcher, str(fault))
        except OSError as error:
            return Problem("launcher.broken", f"the launcher cannot be run: {error}")


def _unreachable(host: str, launcher: Launcher, said: str) -> Problem:
    said = said.removeprefix(f"{host}: ").removeprefix("the agent died (").removesuffix(")")
    if "No module named" in said or (
        launcher.python in said and re.search("not found|No such", said)
    ):
        fix = "install the package there, or name its Python under the launcher's 'python'"
        return Problem("setup.not_installed", f"{launcher.python} lacks pytest-burnin; {fix}")
    if said == "it printed nothing":
        said = "the launcher ended without a word; try its command by hand"
    address = rf"(?<![\w.-])({re.escape(host)}|\d{{1,3}}(\.\d{{1,3}}){{3}})(?![\w-])"
    return Problem("server.unreachable", re.sub(address, "<host>", said, flags=re.IGNORECASE))
