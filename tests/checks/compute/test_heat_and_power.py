"""Heat and power under the compute load and the power steps, on stand-in servers."""

import pytest
from hardware import uuid


def test_heat_and_power_under_the_compute_load(machine, nvml):
    machine.fit_gpus(nvml, 6)
    machine.hardware.set(
        {
            "temperature.0": 80,  # a front module, hardly hotter than the rear ones
            "temperature.1": 88,
            "reasons.1": 0x24,
            "reasons.2": 0x88,
            "reasons.3": 0x8,
            "power.4": 300,
            "field82.5": 97,
        }
    )
    machine.gpu_profile(
        count=6,
        device={"positions": {"front": [8, 6, 4], "rear": [7, 5, 3]}},
        gates={"power.hardware_slowdown": {"max": 0.5}},
        lengths={"compute_per_type": "2s"},
    )
    run = machine.run(
        "suites/l10/test_compute.py", "-k", "temperature or hotter or slowdown or power"
    )
    assert run.causes() == {
        ("error", "thermal.above_peers", "GPU 0"),
        ("fail", "thermal.core", "GPU 1"),
        ("fail", "thermal.slowdown", "GPU 1"),
        ("fail", "slowdown.thermal", "GPU 1"),  # the watch's own, whose gate was left out
        ("fail", "slowdown.brake", "GPU 2"),
        ("fail", "power.brake", "GPU 2"),
        ("fail", "power.hardware_slowdown", "GPU 3"),
        ("error", "power.reached", "GPU 4"),
        ("error", "thermal.memory", "GPU 5"),
    }
    assert "it reached 80 C, 18 C above the other front modules" in run.text
    assert "W of its 700 W limit, which proves little" in run.text


@pytest.mark.parametrize(
    ("driver", "brakes"), [(590, {("fail", "steps.brake", "GPU 0")}), (580, set())]
)
def test_power_steps_are_verified_and_catch_a_brake_between_samples(machine, nvml, driver, brakes):
    """Before driver 590, that field is something else."""
    machine.fit_gpus(nvml, 2, driver=driver)
    machine.hardware.set({"power.0": 200})
    machine.gpu_profile("h100-sxm", lengths={"power_step": "2s"})
    machine.plant("under_load", on=uuid(0), files=machine.hardware.files({"field271.0": 3_000_000}))
    machine.plant("flip", on=uuid(1), nth=3)
    run = machine.run("suites/l10/test_power_steps.py")
    assert run.causes() == {
        ("fail", "steps.errors", "GPU 1"),
        ("error", "steps.swing", "GPU 0"),
        *brakes,
    }
