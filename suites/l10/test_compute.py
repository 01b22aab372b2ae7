"""Sustained matmuls in every number type, each one checked bit for bit, and the heat and power
that they bring."""

import pytest

from pytest_burnin import Burnin, Gate, Gpus, Telemetry
from pytest_burnin.checks.compute import MatmulResults, run_matmuls


@pytest.fixture(scope="module")
def burn(gpus: Gpus, burnin: Burnin) -> MatmulResults:
    has = burnin.profile.device.types or []
    types = [name for name in burnin.selected_keys("compute.*") if name in has]
    if burnin.selected_keys("thermal.*") or burnin.selected_keys("power.*"):
        types = types or list(has)
    return run_matmuls(gpus, types)


@pytest.mark.gate("compute.repeat.*")
def test_products_repeat(burn: MatmulResults, gate: Gate) -> None:
    """The same random matmul gives the same bits every time. Catches one-off flips and NaN."""
    gate.record("checked", burn[gate.key].checked("repeat"), "products")
    gate.check(burn[gate.key].wrong("repeat"))


@pytest.mark.gate("compute.known_answer.*")
def test_known_answers(burn: MatmulResults, gate: Gate) -> None:
    """Exact matmuls, proven on the host, come out right. Catches a GPU that is always wrong."""
    gate.record("checked", burn[gate.key].checked("known_answer"), "products")
    gate.check(burn[gate.key].wrong("known_answer"))


@pytest.mark.gate("compute.vote.*")
def test_devices_agree(burn: MatmulResults, gate: Gate) -> None:
    """Like devices get the same bits from the same work. Catches a repeatable rounding error."""
    gate.cast(burn[gate.key].digests)
    gate.check(burn[gate.key].outvoted())


@pytest.mark.gate("compute.tflops.*")
def test_sustained_speed(burn: MatmulResults, gate: Gate) -> None:
    """Speed once the device has warmed up, against the floor and against the other devices."""
    gate.check(burn.unless_throttled(burn[gate.key].tflops))


@pytest.mark.gate("compute.worst_tflops.*")
def test_worst_window(burn: MatmulResults, gate: Gate) -> None:
    """Speed in the slowest window of the load. Catches throttling that an average hides."""
    gate.slow_below = burn.slow_below(gate.name)
    speeds = burn.unless_throttled(burn[gate.key].worst_tflops)
    gate.check(speeds, what=f"{gate.key} in its worst window")


@pytest.mark.gate("thermal.core")
def test_core_temperature(burn: MatmulResults, gate: Gate) -> None:
    """The highest core temperature during the load."""
    highest = burn.telemetry.map(lambda seen: seen.highest("temperature"))
    gate.check(highest, what="at its core")


@pytest.mark.gate("thermal.memory")
def test_memory_temperature(burn: MatmulResults, gate: Gate) -> None:
    """The highest memory temperature during the load."""
    highest = burn.telemetry.map(lambda seen: seen.highest("memory_temperature"))
    gate.check(highest, what="in its memory")


@pytest.mark.gate("thermal.above_peers")
def test_no_gpu_is_far_hotter(burn: MatmulResults, gate: Gate) -> None:
    """Against the GPUs in the same position. Catches a badly seated heat sink."""
    gate.check(burn.degrees_above_peers)


@pytest.mark.gate("thermal.slowdown")
def test_no_thermal_slowdown(burn: MatmulResults, gate: Gate) -> None:
    """Seconds for which heat throttled the clock. The power cap is normal, and is not counted."""
    gate.check(burn.telemetry.map(Telemetry.thermal_slowdown))


@pytest.mark.gate("power.brake")
def test_no_power_brake(burn: MatmulResults, gate: Gate) -> None:
    """Seconds for which the PSUs throttled the clock."""
    gate.check(burn.telemetry.map(Telemetry.power_brake))


@pytest.mark.gate("power.hardware_slowdown")
def test_no_lasting_hardware_slowdown(burn: MatmulResults, gate: Gate) -> None:
    """The longest stretch of hardware slowdown that neither heat nor the brake explains."""
    gate.check(burn.telemetry.map(Telemetry.hardware_slowdown))


@pytest.mark.gate("power.reached")
def test_the_load_drew_full_power(burn: MatmulResults, gate: Gate) -> None:
    """Mean power in the number type that draws the most, as a share of the limit."""
    gate.check(burn.telemetry.map(Telemetry.power_reached))
