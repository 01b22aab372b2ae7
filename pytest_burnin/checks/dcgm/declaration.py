"""NVIDIA's diagnostic, which runs only if the profile gives its gate a limit."""

from pytest_burnin.loads import Load, Setting, Sizing

_SECONDS_BY_LEVEL = {1: 30, 2: 11 * 60, 3: 45 * 60, 4: 150 * 60}


def _seconds(run: Sizing) -> float:
    is_asked_for = run.profile.gates["dcgm.diag"].has_limit
    return _SECONDS_BY_LEVEL[int(run.durations.dcgm_level)] if is_asked_for else 0


LOADS = [
    Load(
        "suites/l10/test_dcgm.py",
        order=80,
        gates=("dcgm.diag",),
        settings=(Setting("dcgm_level", gpu="1 2 3", cpu="1 2 3", kind="level", sets="depth"),),
        seconds=_seconds,
        tools=("dcgmi",),
        setup_problems="pytest_burnin.checks.dcgm.diag:host_engine_problems",
    )
]
