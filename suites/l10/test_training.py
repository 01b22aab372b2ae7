"""Every GPU trains the same small decoder while it is still hot, and must get the same bits."""

import pytest

from pytest_burnin import Evidence, Gate, Gpus
from pytest_burnin.checks.training.determinism import Replay


@pytest.fixture(scope="module")
def replay(gpus: Gpus, evidence: Evidence) -> Replay:
    return Replay(gpus, evidence)


@pytest.mark.gate("training.vote")
def test_devices_train_alike(replay: Replay, gate: Gate) -> None:
    """Outputs, gradients and weights match at every step. Catches what the loss never shows."""
    gate.cast(replay.ballots)
    gate.check(replay.differing())


@pytest.mark.gate("training.loss_left")
def test_the_model_learnt(replay: Replay, gate: Gate) -> None:
    """The last loss, as a share of the first. A model that learns nothing proves little."""
    gate.check(replay.loss_left)
