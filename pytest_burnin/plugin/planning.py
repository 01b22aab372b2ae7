"""Everything that the head settles before any load starts."""

from __future__ import annotations

import inspect
import secrets
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_burnin import __version__
from pytest_burnin.diagnosis.wording import counted
from pytest_burnin.launch.launcher import Launcher, local_host
from pytest_burnin.plugin import markers, stages
from pytest_burnin.plugin.assignment import Assignment
from pytest_burnin.plugin.collection import Collection, parameter
from pytest_burnin.plugin.selection import Selection, parse_gpu_list, write_gpu_list
from pytest_burnin.reports.repro import Repro
from pytest_burnin.results.evidence import unique_file_name
from pytest_burnin.results.records import Gap, Plan, PlannedTest
from pytest_burnin.spec.detection import gpus_in_sight
from pytest_burnin.spec.draft import Draft
from pytest_burnin.spec.errors import SpecError
from pytest_burnin.spec.layer import CheckFile, Length, Level
from pytest_burnin.targets.fitting import fit_profile


class Planner:
    level: Level = "l10"

    def __init__(self, config: pytest.Config, launcher: Launcher) -> None:
        """Reads the profile, and looks at the server once."""
        option = config.option
        self.target = local_host()
        self.length: Length = option.burnin_length or "smoke"
        self.seed: int = (
            secrets.randbelow(10**9) if option.burnin_seed is None else option.burnin_seed
        )
        self.detected = option.burnin_profile is None
        self._launcher = launcher
        self._force_loads = bool(option.burnin_force_loads)

        named = (
            None if self.detected else Draft(option.burnin_profile, config.invocation_params.dir)
        )
        self.draft, self._found = fit_profile(self.target, launcher, named)

        self._gpu_count = self.draft.device.count or 0
        self._gpus = None
        if option.burnin_gpus is not None:
            self._gpus = parse_gpu_list(option.burnin_gpus, self._gpu_count)
        self._checks = self.draft.checks.get(self.level, [])
        self.selection = Selection(config, self.level, self._checks)
        self.collected: list[pytest.Item] = []
        self.skipped_files: dict[str, str] = {}

    @property
    def devices(self) -> list[str]:
        found = self._found["processors" if self.draft.device.kind == "cpu" else "gpus"]
        return [device["name"] or "unreadable GPU" for device in found]

    def collection(self) -> Collection:
        file_ids = {check.file: str(check.id) for check in self._checks}
        return Collection(self.target, self._gpu_count, self.draft.gate_names, file_ids)

    def freeze(self) -> None:
        own_files = {
            str(item.path.resolve()): item.nodeid.partition("::")[0]
            for item in self.collected
            if not markers.is_shipped(item)
        }
        for check in self._checks:
            if check.file not in own_files and check.id not in self.skipped_files:
                raise SpecError(check.file, "this check file holds no test_ function")
        # Files from the command line are frozen too, so that a repro finds every gate's check.
        listed = {check.file for check in self._checks}
        extra = [CheckFile(file=f, id=name) for f, name in own_files.items() if f not in listed]
        if checks := [*self._checks, *extra]:
            self.draft.checks[self.level] = checks
        self.profile = markers.freeze(self.draft, self.collected, self.level)

    def wants(self, item: pytest.Item) -> bool:
        on_chosen_gpu = self._gpus is None or parameter(item, "gpu") in (None, *self._gpus)
        return on_chosen_gpu and self.selection.wants(item)

    def repro(self, config: pytest.Config, folder: Path, arguments: Sequence[str]) -> Repro:
        options = [f"--burnin-length={self.length}", f"--burnin-seed={self.seed}", *arguments]
        if self._gpus is not None:
            options.append(f"--burnin-gpus={write_gpu_list(self._gpus)}")
        options += ["--burnin-force-loads"] * self._force_loads
        return Repro(
            self._launcher.python,
            config.invocation_params.dir,
            options,
            folder / "profile.yaml",
            self.profile.as_yaml(),
            stages.to_reproduce,
        )

    def plan(self, items: Sequence[pytest.Item], repro: Repro) -> Plan:
        folders: set[str] = set()
        tests = []
        for item in items:
            module, _, name = item.nodeid.partition("::")
            folder = unique_file_name(f"{Path(module).stem}.{name}", folders)
            function = getattr(item, "function", None)
            tests.append(
                PlannedTest(
                    id=item.nodeid,
                    target=self.target,
                    gate=parameter(item, "gate"),
                    folder=f"evidence/{self.target}/{folder}",
                    repro=repro.command(item.nodeid),
                    description=(function and inspect.getdoc(function)) or "",
                )
            )
        return Plan(
            version=__version__,
            level=self.level,
            length=self.length,
            seed=self.seed,
            profile=self.profile.name,
            profile_hash=self.profile.hash,
            device_kind=str(self.profile.device.kind),
            started=time.time(),
            tests=tests,
            devices={self.target: self.devices},
            gaps={self.target: self._gaps(items)},
        )

    def _gaps(self, items: Sequence[pytest.Item]) -> list[Gap]:
        selected = set(items)
        left_out = {
            parameter(item, "gate") or item.nodeid: None
            for item in self.collected
            if item not in selected
        }
        taken = {parameter(item, "gate") for item in items}
        gaps = []
        for name, gate in self.profile.gates.items():
            deselected = left_out.pop(name, False) is None
            if gate.level == self.level and gate.waived:
                gaps.append(Gap("waived", name, gate.waived))
            elif gate.level == self.level and (deselected or name not in taken):
                gaps.append(Gap("left_out", name, "not selected"))
        gaps += [Gap("left_out", name, "not selected") for name in left_out if "::" in name]
        gaps += [Gap("left_out", name, why) for name, why in self.skipped_files.items()]
        if self._gpus and (others := sorted(set(range(self._gpu_count)) - set(self._gpus))):
            gaps.append(Gap("left_out", f"GPU {write_gpu_list(others)}", "--burnin-gpus"))
        if self.profile.device.kind == "cpu" and (untested := gpus_in_sight(self._found)):
            what = f"this server's {counted(untested, 'GPU')}"
            gaps.append(Gap("left_out", what, "the profile is for a CPU"))
        return gaps

    def assignment(
        self, config: pytest.Config, items: Sequence[pytest.Item], plan: Plan, arguments: list[str]
    ) -> Assignment:
        return Assignment(
            target=self.target,
            tests=plan.tests,
            profile=self.profile,
            length=self.length,
            seed=self.seed,
            gpus=self._gpus,
            max_failures=config.getoption("maxfail") or 0,
            force_loads=self._force_loads,
            pytest_arguments=arguments,
            import_path=sys.path,
            files=list(dict.fromkeys(str(item.path) for item in items)),
            gate_names=self.draft.gate_names,
        )


def split_by_gpu(whole: Assignment, items: Sequence[pytest.Item]) -> list[list[Assignment]]:
    """The tests that need the server to themselves; an assignment for each GPU; the counters."""
    serial, closing = [], []
    by_gpu: dict[int, list[PlannedTest]] = defaultdict(list)
    for item, test in zip(items, whole.tests, strict=True):
        gpu = parameter(item, "gpu")
        if stages.module_of(test.id) == stages.CLOSING:
            closing.append(test)
        elif gpu is None or "gpus" in getattr(item, "fixturenames", ()):
            serial.append(test)
        else:
            by_gpu[gpu].append(test)
    if not by_gpu:
        return [[whole]]
    first, last = (
        [whole.model_copy(update={"tests": tests})] if tests else [] for tests in (serial, closing)
    )
    side_by_side = [
        whole.model_copy(update={"tests": tests, "gpus": [gpu], "side_by_side": True})
        for gpu, tests in by_gpu.items()
    ]
    return [first, side_by_side, last]
