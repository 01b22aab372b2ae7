"""All GPUs step between idle and full load together, which is what trips a weak PSU."""

import pytest

from pytest_burnin import SET_UP_SECONDS, Burnin, Gate, Gpus, LoadResults, Telemetry
from pytest_burnin.checks.power import STEP_POWER, hungriest_type, wrong_matmuls


@pytest.fixture(scope="module")
def steps(gpus: Gpus, burnin: Burnin) -> LoadResults:
    durations = burnin.durations
    return gpus.run(
        STEP_POWER,
        type_name=hungriest_type(burnin.profile.device),
        seconds=durations.power_steps,
        step=durations.power_step,
        stagger=burnin.stagger,
        timeout=durations.power_steps + 5 * durations.power_step + SET_UP_SECONDS,
        hang_after=durations.hang_after,
    )


@pytest.mark.gate("steps.errors")
def test_products_survive_the_steps(steps: LoadResults, gate: Gate) -> None:
    """No GPU dies or computes wrongly as the voltage dips and recovers."""
    gate.check(steps.map(lambda result: wrong_matmuls([result], under="power steps")))


@pytest.mark.gate("steps.brake")
def test_no_power_brake_in_the_steps(steps: LoadResults, gate: Gate) -> None:
    """The PSUs never have to ask a GPU to slow down."""
    gate.check(steps.telemetry.map(Telemetry.power_brake))


@pytest.mark.gate("steps.hardware_slowdown")
def test_no_lasting_slowdown_in_the_steps(steps: LoadResults, gate: Gate) -> None:
    """The longest stretch of hardware slowdown that neither heat nor the brake explains."""
    gate.check(steps.telemetry.map(Telemetry.hardware_slowdown))


@pytest.mark.gate("steps.swing")
def test_the_steps_were_steep(steps: LoadResults, gate: Gate) -> None:
    """From the lowest power to the highest, as a share of the limit. Small steps prove little."""
    gate.check(steps.telemetry.map(lambda seen: seen.power_swing("steps")))
