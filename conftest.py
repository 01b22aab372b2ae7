"""Sorts the project's own tests into tiers, and deals them out to xdist's workers."""

import sys
from pathlib import Path

import pytest

MARKERS = {
    "rule": "the tier that runs in pytest's own process; `make test-fast` runs it",
    "shared": "the tier of tests that look at one run, which their module makes once",
    "process": "the tier of tests that start a burn-in or a service of their own",
    "long": "takes half a minute or more, so it starts first",
    "cold(*kinds)": "looks at these processes of a run, or at all, so they are not warm forks",
    "real_gpu": "needs an NVIDIA GPU and a CUDA build of torch; `make gpu-check` runs these",
}


def pytest_configure(config):
    if not config.pluginmanager.has_plugin(str(Path(__file__).parent / "tests/conftest.py")):
        # A burn-in that is started in this checkout must not send this file to its servers.
        config.pluginmanager.unregister(sys.modules[__name__])
        return
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def tier_of(item):
    if "shared_machine" in item.fixturenames or item.get_closest_marker("shared"):
        return "shared"
    if {"machine", "need"} & set(item.fixturenames) or item.get_closest_marker("process"):
        return "process"
    return "rule"


@pytest.hookimpl(tryfirst=True)  # before -m selects, and before xdist reads the groups
def pytest_collection_modifyitems(items):
    for item in items:
        tier = tier_of(item)
        if not item.get_closest_marker("real_gpu"):  # so that `-m rule` needs no GPU
            item.add_marker(tier)
        if tier == "shared":  # or each worker would make the run again
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    # A module's shared tests stay together, or its run would be made twice.
    shared = [item for item in items if tier_of(item) == "shared"]
    long_runs = {item.path for item in shared if item.get_closest_marker("long")}
    for item in shared:
        if item.path in long_runs:
            item.add_marker("long")
    # A test that opens the GPU in this process would make it busy for the burn-ins after it. The
    # quick ones come late, to fill the gaps.
    items.sort(
        key=lambda item: (
            "device" in item.fixturenames,
            not item.get_closest_marker("long"),
            tier_of(item) == "rule",
        )
    )
