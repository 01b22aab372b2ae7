"""The order of a run: cheapest first, and the error counters last of all."""

from __future__ import annotations

import pytest

from pytest_burnin.results.records import Result

CENSUS = "suites/l10/test_census.py"
CLOSING = "suites/l10/test_counters.py"

_SITE_CHECKS = "any other"
_ORDER = [
    CENSUS,
    "suites/l10/test_pcie.py",
    "suites/l10/test_nvlink.py",
    "suites/l10/test_memory.py",
    "suites/l10/test_host_memory.py",
    "suites/l10/test_power_steps.py",
    "suites/l10/test_compute.py",
    "suites/l10/test_dcgm.py",
    _SITE_CHECKS,
    CLOSING,
]


def module_of(test_id: str) -> str:
    return test_id.partition("::")[0]


def place(item: pytest.Item) -> int:
    module = module_of(item.nodeid)
    return _ORDER.index(module if module in _ORDER else _SITE_CHECKS)


def is_a_load(item: pytest.Item) -> bool:
    takes_gpus = {"gpus", "gpu"} & set(getattr(item, "fixturenames", ()))
    return bool(takes_gpus) and module_of(item.nodeid) not in (CENSUS, CLOSING)


def makes_loads_pointless(result: Result) -> bool:
    """After a repair or a change of setting, they would all have to be run again."""
    is_a_setting = (result.test.gate or "").startswith("setting.")
    return module_of(result.test.id) == CENSUS and any(
        finding.severity == "fail"
        or (is_a_setting and not finding.signature.endswith(".unmeasured"))
        for finding in result.findings
    )


def to_reproduce(test_id: str) -> str:
    """The counters rise only under the loads before them."""
    return "suites/l10" if module_of(test_id) == CLOSING else test_id
