"""All GPUs step between idle and full load together, which is what trips a weak power supply."""

import pytest

from pytest_burnin import Gate, Gpus
from pytest_burnin.diagnosis.watched import Watched
from pytest_burnin.targets.power_steps import PowerSteps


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
    gate.check(steps.watched.map(Watched.power_brake))


@pytest.mark.gate("steps.swing")
def test_the_steps_were_steep(steps: PowerSteps, gate: Gate) -> None:
    """From the lowest power to the highest, as a share of the limit. Small steps prove little."""
    gate.check(steps.swing)
