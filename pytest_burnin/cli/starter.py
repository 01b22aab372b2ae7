"""A starting profile: what one good server has, demanded of the others."""

from __future__ import annotations

import json
import math
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from pytest_burnin.diagnosis.wording import number
from pytest_burnin.launch.launcher import LocalLauncher, local_host
from pytest_burnin.launch.messages import Message
from pytest_burnin.reports.text import fold_names
from pytest_burnin.results.clock import timestamp
from pytest_burnin.results.evidence import CENSUS_FILE
from pytest_burnin.results.journal import FILE_NAME, read_journal
from pytest_burnin.results.run import Run
from pytest_burnin.spec.detection import gpus_in_sight
from pytest_burnin.spec.draft import Draft, shipped_profiles
from pytest_burnin.spec.errors import SpecError
from pytest_burnin.spec.profile import Profile
from pytest_burnin.targets.census import host_figures, host_versions
from pytest_burnin.targets.fitting import fit_profile

_MEMORY_MARGIN = 0.99  # the kernel reserves a little more or less; one DIMM in 64 is 1.6%
_SPEED_MARGIN = 0.9
_SPEED_UNITS = ("TFLOP/s", "GB/s")


@dataclass
class Starter:
    origin: str
    data: dict[str, Any]
    remarks: list[str] = field(default_factory=list)

    def as_yaml(self) -> str:
        gates = self.data.get("gates", {})
        top = {key: value for key, value in self.data.items() if value and key != "gates"}
        lines = [
            f"# Written by `burnin init` from {json.dumps(self.origin)[1:-1]}. Edit it freely."
        ]
        lines += [_dump(top, flow=None), *(["gates:"] if gates else [])]
        lines += [f"  {name}: {_dump(gate, flow=True)}" for name, gate in gates.items()]
        return "\n".join(lines) + "\n"


def _dump(value: object, flow: bool | None) -> str:
    return yaml.safe_dump(value, sort_keys=False, default_flow_style=flow, width=10_000).rstrip()


def from_this_server() -> Starter:
    host = local_host()
    draft, found = fit_profile(host, LocalLauncher(), None)
    states = [*found["gpus"], *found["survey"]["gpus"].values()]
    problems = [state["fault"]["message"] for state in states if state["fault"]]
    if gpus_in_sight(found) and len(found["gpus"]) < max(draft.device.count or 0, 1):
        listed = f"the driver lists {len(found['gpus'])} of {draft.device.count} GPUs"
        problems.append(f"{listed} ({found.get('driver_error', 'look at the kernel log')})")
    if problems:
        raise SpecError(host, f"this is no known-good server; a GPU is unusable: {problems[0]}")
    starter = _from_census(f"{host} on {timestamp()[:10]}", draft.name, draft.freeze(), found)
    starter.remarks.append(
        "Speeds are the shipped profile's. For your own, pass a quick or full run to --from."
    )
    return starter


def from_run(folder: Path, beside: Path) -> Starter:
    try:
        run = read_journal(folder)
    except OSError:
        raise SpecError(str(folder), f"it is no run's folder: it has no {FILE_NAME}") from None
    except (ValueError, KeyError) as error:
        raise SpecError(str(folder), f"its journal is damaged: {error}") from None
    target = run.targets[0]
    if (verdict := run.verdict(target)) in ("fail", "error"):
        cause = run.causes(target)[0].finding.signature
        raise SpecError(str(folder), f"its verdict is {verdict} ({cause}); use a run that passed")
    files = (file for result in run.results(target) for file in result.attachments)
    path = next((folder / file.path for file in files if file.name == CENSUS_FILE), None)
    try:
        found = json.loads(path.read_text()) if path else None
    except (OSError, ValueError):
        found = None
    if not found:
        raise SpecError(str(folder), "it holds no census; use a run of all of suites/l10")

    frozen = folder / "profile.yaml"
    profile = Draft(os.path.abspath(frozen), Path(), where=str(folder)).freeze()
    is_shipped = profile.name in shipped_profiles() and not profile.checks
    base = profile.name if is_shipped else os.path.relpath(frozen, beside)
    origin = f"a {run.plan.length} run on {target} on {timestamp(run.plan.started)[:10]}"
    starter = _from_census(origin, base, profile, found)
    if not is_shipped:
        starter.remarks.append(f"It extends the run's frozen profile, so keep {base}.")
    if run.plan.length == "smoke":
        starter.remarks.append(
            "No speeds were taken: a smoke run's bursts are not sustained rates."
        )
    else:
        starter.data["gates"] |= _speed_floors(run, profile, origin)
    return starter


def _from_census(origin: str, base: str, profile: Profile, found: Message) -> Starter:
    is_gpu = profile.device.kind == "gpu"
    device = profile.device.model_dump(
        include={"count", "types", "nvlinks", "fabric"}, exclude_none=True
    )
    if is_gpu and not profile.device.models:
        device["models"] = sorted({gpu["name"] for gpu in found["gpus"]})
    versions = {key: {host_versions(found)[key]} for key in ("driver", "bios")}
    versions |= {key: {gpu[key] for gpu in found["gpus"]} for key in ("vbios", "inforom")}
    pins = {key: sorted(map(str, seen)) for key, seen in versions.items() if seen and all(seen)}

    gates: dict[str, Any] = {}
    for key, value in host_figures(found["host"]).items():
        if value:
            least = math.floor(value * _MEMORY_MARGIN) if key == "host_memory" else value
            gates[f"census.{key}"] = {"min": least, "source": f"As found in {origin}"}
    waived = {name: gate.waived for name, gate in profile.gates.items() if gate.waived}
    gates |= {name: {"waived": reason} for name, reason in waived.items()}
    starter = Starter(origin, {"extends": base, "device": device, "firmware": pins, "gates": gates})
    if waived:
        starter.remarks.append(
            f"WAIVED, so never judged: {fold_names(waived)}. Each line gives its reason; "
            "delete those that you can mend."
        )
    return starter


def _speed_floors(run: Run, profile: Profile, origin: str) -> dict[str, Any]:
    measured: dict[str, list[float]] = defaultdict(list)
    for result in (result for target in run.targets for result in run.results(target)):
        for each in result.measurements:
            if each.name == result.test.gate and each.unit in _SPEED_UNITS:
                measured[each.name].append(each.value)
    floors = {}
    for name, values in measured.items():
        gate, floor = profile.gates[name], float(number(_SPEED_MARGIN * min(values)))
        is_firm = gate.min is not None and "min" not in gate.limit.provisional
        if not name.startswith("census.") and not (is_firm and floor <= (gate.min or 0)):
            source = f"{_SPEED_MARGIN:.0%} of the slowest in {origin}"
            floors[name] = {"min": int(floor) if floor.is_integer() else floor, "source": source}
    return floors
