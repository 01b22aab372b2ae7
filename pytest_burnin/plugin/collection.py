"""Turns each check into one test for each target and gate, alike on the head and in a worker."""

from __future__ import annotations

import inspect
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from pytest_burnin.plugin.pytest_private import ANY_SERVER, ServersTest, parameter, require_names
from pytest_burnin.plugin.suites import suites_around
from pytest_burnin.spec import gates
from pytest_burnin.spec.gates import key_of


@dataclass(eq=False)  # pluggy hashes its plugins
class Collection:
    level: str
    targets: Sequence[str]
    gpu_count: int
    gate_names: Sequence[str]
    file_ids: Mapping[str, str]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        require_names(session)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makemodule(
        self, module_path: Path, parent: pytest.Collector
    ) -> pytest.Module | None:
        """Test ids must not depend on where the files are installed, or on the current folder."""
        path = module_path.resolve()
        if suites := suites_around(path):
            module_id = path.relative_to(suites.parent).as_posix()
        elif str(path) in self.file_ids:
            module_id = self.file_ids[str(path)]
        elif module_path.is_relative_to(parent.config.rootpath):
            return None
        else:
            module_id = str(path)
        module: pytest.Module = pytest.Module.from_parent(
            parent, path=module_path, nodeid=module_id
        )
        return module

    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makeitem(
        self, collector: pytest.Collector, name: str, obj: object
    ) -> Generator[None, Any, Any]:
        """A shipped check is no part of a run whose profile lacks its gate, or of another level."""
        made = yield
        marks = getattr(obj, "pytestmark", ()) if inspect.isfunction(obj) else ()
        if not made and any(mark.name == "gate" for mark in marks):
            raise collector.CollectError(
                f"{name} has a gate marker but would never run; start its name with test_"
            )
        if isinstance(made, list) and suites_around(collector.path.resolve()):
            wanted = self.gate_names if collector.path.parent.name == self.level else ()
            made = [item for item in made if parameter(item, "gate") in wanted]
        if isinstance(made, list) and len(self.targets) > 1:
            return [copy for check in made for copy in self._copies(check)]
        return made

    def _copies(self, check: Any) -> list[pytest.Item]:
        if ANY_SERVER not in check.name:
            return [check]
        return [
            ServersTest.from_parent(check.parent, check=check, target=host) for host in self.targets
        ]

    @pytest.hookimpl(tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        targets = self.targets if len(self.targets) == 1 else [ANY_SERVER]
        metafunc.parametrize("burnin_target", targets, indirect=True)
        if "gpu" in metafunc.fixturenames:
            numbers = range(self.gpu_count)
            metafunc.parametrize("gpu", numbers, ids=[f"gpu{n}" for n in numbers], indirect=True)
        if names := self._gates_of(metafunc):
            if "gate" not in metafunc.fixturenames:
                metafunc.fixturenames.append("gate")
            keys = [key_of(name) for name in names]
            ids = keys if len(set(keys)) == len(keys) else names
            metafunc.parametrize("gate", names, ids=ids, indirect=True)

    def _gates_of(self, metafunc: pytest.Metafunc) -> list[str]:
        """A marker that is wrong yields nothing here; the head refuses it after collection."""
        names: list[str] = []
        for marker in metafunc.definition.iter_markers("gate"):
            for name in marker.args:
                if isinstance(name, str):
                    is_pattern = gates.is_pattern(name)
                    names += gates.matching(name, self.gate_names) if is_pattern else [name]
        return list(dict.fromkeys(names))
