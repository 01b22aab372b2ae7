"""Every GPU trains the same small decoder while it is still hot, and must get the same bits."""

import pytest

from pytest_burnin import Gate, Gpus
from pytest_burnin.checks.training import TrainingResults, run_training


@pytest.fixture(scope="module")
def training(gpus: Gpus) -> TrainingResults:
    return run_training(gpus)


@pytest.mark.gate("training.vote")
def test_devices_train_alike(training: TrainingResults, gate: Gate) -> None:
    """Outputs, gradients and weights match at every step. Catches what the loss never shows."""
    gate.cast(training.digests)
    gate.check(training.differing())


@pytest.mark.gate("training.loss_left")
def test_the_model_learnt(training: TrainingResults, gate: Gate) -> None:
    """The last loss, as a share of the first. A model that learns nothing proves little."""
    gate.check(training.loss_left)
