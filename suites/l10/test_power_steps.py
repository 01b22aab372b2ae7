"""All GPUs step between idle and full load together, which is what trips a weak power supply."""

import pytest

from pytest_burnin import Gate, Gpus
from pytest_burnin.checks.power.power_steps import PowerSteps
from pytest_burnin.diagnosis.telemetry.load_telemetry import Watched
from pytest_burnin.targets.shared_faults import SUPPLIES, as_one_if_shared


@pytest.fixture(scope="module")
def steps(gpus: Gpus) -> PowerSteps:
    return PowerSteps(gpus)


@pytest.mark.gate("steps.errors")
def test_products_survive_the_steps(steps: PowerSteps, gate: Gate) -> None:
    """No GPU dies or computes wrongly as the voltage dips and recovers."""
    gate.check(steps.wrong)


@pytest.mark.gate("steps.brake")
def test_no_power_brake_in_the_steps(steps: PowerSteps, gate: Gate) -> None:
    """The supplies never have to ask a GPU to slow down."""
    gate.check(as_one_if_shared(steps.watched.map(Watched.power_brake), SUPPLIES))


@pytest.mark.gate("steps.hardware_slowdown")
def test_no_lasting_slowdown_in_the_steps(steps: PowerSteps, gate: Gate) -> None:
    """The longest stretch of hardware slowdown that neither heat nor the brake explains."""
    gate.check(steps.watched.map(Watched.hardware_slowdown))


@pytest.mark.gate("steps.swing")
def test_the_steps_were_steep(steps: PowerSteps, gate: Gate) -> None:
    """From the lowest power to the highest, as a share of the limit. Small steps prove little."""
    gate.check(steps.swing)
