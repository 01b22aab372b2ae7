"""Sustained matrix products in every number type, each one checked bit for bit."""

import pytest

from pytest_burnin import Burnin, Evidence, Gate, Gpus
from pytest_burnin.targets.compute import Burn


@pytest.fixture(scope="module")
def burn(gpus: Gpus, burnin: Burnin, evidence: Evidence) -> Burn:
    has = burnin.profile.device.types or ()
    types = [name for name in burnin.selected_keys("compute.*") if name in has]
    return Burn(gpus, types, burnin.durations, evidence)


@pytest.mark.gate("compute.repeat.*")
def test_products_repeat(burn: Burn, gate: Gate) -> None:
    """The same random product gives the same bits every time. Catches one-off flips and NaN."""
    gate.record("checked", burn[gate.key].checked("repeat"), "products")
    gate.check(burn[gate.key].wrong("repeat"))


@pytest.mark.gate("compute.known_answer.*")
def test_known_answers(burn: Burn, gate: Gate) -> None:
    """Exact products, proven on the host, come out right. Catches a unit that is always wrong."""
    gate.record("checked", burn[gate.key].checked("known_answer"), "products")
    gate.check(burn[gate.key].wrong("known_answer"))


@pytest.mark.gate("compute.vote.*")
def test_devices_agree(burn: Burn, gate: Gate) -> None:
    """Like devices get the same bits from the same work. Catches a repeatable rounding error."""
    gate.check(burn[gate.key].outvoted())


@pytest.mark.gate("compute.tflops.*")
def test_sustained_speed(burn: Burn, gate: Gate) -> None:
    """Speed once the device has warmed up, against the floor and against the other devices."""
    gate.check(burn[gate.key].tflops)


@pytest.mark.gate("compute.worst_tflops.*")
def test_worst_window(burn: Burn, gate: Gate) -> None:
    """Speed in the slowest window of the load. Catches throttling that an average hides."""
    gate.check(burn[gate.key].worst_tflops, what=f"{gate.key} in its worst window")
