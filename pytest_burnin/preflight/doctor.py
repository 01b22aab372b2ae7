"""What would waste a night, for every server of an inventory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import NamedTuple

from pytest_burnin.checks.network.setup_problems import lacking_for_l12
from pytest_burnin.diagnosis.hardware.partial_server import too_small_a_share
from pytest_burnin.diagnosis.server_problems import (
    Problem,
    odd_versions,
    problems_of,
    sudoers_lines,
)
from pytest_burnin.launch.launcher import Launcher
from pytest_burnin.loads import Load, shipped_loads
from pytest_burnin.preflight.discovery import visit_all
from pytest_burnin.spec.accelerators import is_part_of_a_board, untested_accelerators
from pytest_burnin.spec.detection import completed_device, detect_profile
from pytest_burnin.spec.facility import Wiring
from pytest_burnin.spec.layer import Device
from pytest_burnin.spec.profile import Profile


class Checkup(NamedTuple):
    problems: dict[Problem, list[str]]  # the hosts that have each
    sudoers: dict[tuple[str, ...], list[str]]  # the hosts that need each set of lines
    before_l12: str | None


def check_up(
    hosts: Sequence[str],
    launcher: Launcher,
    profile: Profile | None,
    wiring: Wiring,
    site_loads: Sequence[Load],
) -> Checkup:
    """With no `profile`, each server's is detected."""
    tools = [tool for load in site_loads for tool in load.tools]
    answers = visit_all(hosts, launcher, profile.device if profile else Device(), tools)
    rules = [resolve_name(load.setup_problems) for load in shipped_loads() if load.setup_problems]
    hosts_with, hosts_needing = defaultdict(list), defaultdict(list)
    fleet = {host: found for host, found in answers.items() if not isinstance(found, Problem)}
    detected: dict[object, Profile] = {}
    for host, found in answers.items():
        if isinstance(found, Problem):
            hosts_with[found].append(host)
            continue
        design = (
            *((gpu["name"], gpu["module"], gpu["fabric"]) for gpu in found["gpus"]),
            bool(untested_accelerators(found)),
            is_part_of_a_board(found),
            len(found["on_bus"]),
            len(found["nvswitches"]),
        )
        if not profile and design not in detected:
            detected[design] = detect_profile(found).freeze()
        its = profile or detected[design]
        fitted = its.model_copy(update={"device": completed_device(its.device, found)})
        if sliver := too_small_a_share(found, fitted, launcher.terms(host).get("remote", False)):
            hosts_with[sliver].append(host)
        of_loads = (problem for rule in rules for problem in rule(found, fitted, wiring))
        for problem in (*problems_of(found, fitted, site_loads), *of_loads):
            hosts_with[problem].append(host)
        if lines := sudoers_lines(found, fitted):
            hosts_needing[lines].append(host)
    for host, problem in odd_versions(fleet, profile.firmware if profile else {}):
        hosts_with[problem].append(host)
    judged_by = profile or next(iter(detected.values()), None)
    lack = lacking_for_l12(fleet.values(), judged_by, wiring) if judged_by else None
    return Checkup(hosts_with, hosts_needing, lack)
