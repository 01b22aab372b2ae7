"""The order of a run: cheapest first, then the error counters, and at last the other servers."""

from __future__ import annotations

from collections.abc import Sequence

import pytest

from pytest_burnin.loads import load_of
from pytest_burnin.plugin.pytest_private import fixture_definitions
from pytest_burnin.results.common_cause import FLEET_SPEED
from pytest_burnin.results.records import Result
from pytest_burnin.results.run import Brief
from pytest_burnin.spec.profile import Profile

# Under these, the loads that follow would hang, or fail good hardware.
_SETTINGS_OF_THE_BOARD = ("setting.passthrough", "setting.peer_access")


def module_of(test_id: str) -> str:
    return test_id.partition("::")[0]


def place(item: pytest.Item) -> tuple[bool, int]:
    return compares_servers(item), load_of(module_of(item.nodeid)).order


def our_fixtures(item: pytest.Item) -> set[str]:
    """A site may wrap one of them, or have a `rack` or a `fleet` of its own."""
    defined = fixture_definitions(item)
    return {name for name, overriding in defined.items() if _leads_to_ours(name, overriding)}


def _leads_to_ours(name: str, overriding: Sequence[pytest.FixtureDef[object]]) -> bool:
    for each in reversed(overriding):
        if each.func.__module__ == "pytest_burnin.plugin.worker.fixtures":
            return True
        if name not in each.argnames:
            break
    return False


def compares_servers(item: pytest.Item) -> bool:
    return "fleet" in getattr(item, "fixturenames", ()) and "fleet" in our_fixtures(item)


def source_of(gate: str | None) -> str | None:
    """`fleet.memory.bandwidth` compares what `memory.bandwidth` measured."""
    return gate.removeprefix("fleet.") if gate and gate.startswith("fleet.") else None


def sources_of(gate: str | None, profile: Profile) -> list[str]:
    """All the gates whose measurements `gate` compares."""
    if gate == FLEET_SPEED:
        return list(profile.healthy_figures)
    return list(filter(None, [source_of(gate)]))


def may_load(module: str) -> bool:
    return load_of(module).role not in ("census", "closing")


def is_a_load(item: pytest.Item) -> bool:
    takes_gpus = {"gpus", "gpu"} & set(getattr(item, "fixturenames", ()))
    return bool(takes_gpus) and may_load(module_of(item.nodeid))


def makes_loads_pointless(result: Result | Brief) -> bool:
    """After a repair or a change of setting, every load would have to be run again."""
    is_a_setting = (result.test.gate or "").startswith("setting.")
    if any(finding.signature in _SETTINGS_OF_THE_BOARD for finding in result.findings):
        return True
    return load_of(result.test.module).role == "census" and any(
        finding.severity == "fail"
        or (is_a_setting and not finding.signature.endswith(".unmeasured"))
        for finding in result.findings
    )


def to_reproduce(test_id: str) -> str:
    """The counters rise only under the loads before them."""
    module = module_of(test_id)
    return module.rpartition("/")[0] if load_of(module).role == "closing" else test_id
