"""Faults planted in the output of the real torch operation, on a lone device."""

import re

import numpy as np
import planted
import pytest
import torch

from pytest_burnin.checks.compute import workload
from pytest_burnin.spec.detection import types_of
from pytest_burnin.workloads.bits import bits_of
from pytest_burnin.workloads.known_answer import KnownAnswer, output_types
from pytest_burnin.workloads.number_types import NUMBER_TYPES, Shape, select_arithmetic
from pytest_burnin.workloads.reporter import Reporter
from pytest_burnin.workloads.verified_load import VerifiedLoad, solve

FLOATS = [name for name in NUMBER_TYPES if name != "int8"]
SMALL = Shape(32, 512)


@pytest.fixture(params=NUMBER_TYPES)
def name(request, device):
    if device != "cpu" and request.param not in types_of(torch.cuda.get_device_capability()):
        pytest.skip(f"this GPU has no {request.param}")
    if (device, request.param) == ("cpu", "fp8") and torch.__version__ < "2.7":
        pytest.skip("this torch has no fp8 product on a processor")
    return request.param


def width(name):
    return 8 * NUMBER_TYPES[name].output.itemsize


def run(name, device, fault=None, rounds=2, seed=7, **arguments):
    """Each round has two first products and repeats each once, then runs the known answers."""
    sent = []
    with pytest.MonkeyPatch.context() as patch:
        if fault:
            fault(patch.setattr, **arguments)
        load = VerifiedLoad(
            NUMBER_TYPES[name], SMALL, torch.device(device), seed, 1, Reporter(sent.append)
        )
        load.renew_known_answers()
        for _ in range(rounds):
            load.run_round(0)
        return {**load.finish(), "faults": [m for m in sent if m["event"] == "fault"]}


@pytest.mark.parametrize("nth", [0, 1, 2, 7], ids=["first", "second-first", "repeat", "last"])
def test_a_one_off_flip_of_any_bit_is_found_and_described(name, device, nth):
    for bit in range(width(name)):
        result = run(name, device, planted.flip, bit=bit, nth=nth)
        assert result["wrong"] == {"repeat": 1, "known_answer": 0}, bit
        (mismatch,) = result["mismatches"]
        (element,) = mismatch["samples"]
        assert (element["row"], element["column"]) == planted.ELEMENT
        assert int(element["expected"], 16) ^ int(element["actual"], 16) == 1 << bit
        assert (mismatch["type"], mismatch["seed"], mismatch["elements"]) == (name, 7, 1)
        assert [fault["signature"] for fault in result["faults"]] == [f"compute.repeat.{name}"]


def test_a_wrong_first_product_is_not_taken_for_the_expected_one(device):
    first, later = (run("fp32", device, planted.flip, nth=nth) for nth in (0, 2))
    assert first["mismatches"][0]["samples"] == later["mismatches"][0]["samples"]


@pytest.mark.parametrize("value", [0, 1])
def test_any_bit_stuck_in_one_element_of_every_product_is_found(name, device, value):
    for bit in range(width(name)):
        result = run(name, device, planted.stuck_bit, rounds=1, bit=bit, value=value)
        found = [m for m in result["mismatches"] if m["way"] == "known_answer"]
        assert found, bit
        (element,) = found[0]["samples"]
        assert (element["row"], element["column"]) == planted.ELEMENT
        assert int(element["actual"], 16) >> bit & 1 == value
        assert int(element["expected"], 16) ^ int(element["actual"], 16) == 1 << bit


@pytest.mark.parametrize("value", [0, 1])
def test_a_bit_stuck_in_every_element_is_found(name, device, value):
    result = run(name, device, planted.stuck_bit, bit=0, value=value, everywhere=True)
    assert result["mismatches"][0]["elements"] > SMALL.side**2 / 4


@pytest.mark.parametrize(("nth", "way"), [(3, "repeat"), (None, "known_answer")])
def test_errors_that_cancel_in_a_sum_are_found(name, device, nth, way):
    mismatch = run(name, device, planted.errors_that_cancel, nth=nth)["mismatches"][0]
    assert (mismatch["way"], mismatch["elements"]) == (way, 4)


@pytest.mark.parametrize("name", FLOATS, indirect=True)
@pytest.mark.parametrize("when", [{"nth": 0}, {"nth": 3}, {}, {"only_random": True}], ids=str)
def test_nan_is_found_even_when_it_repeats(name, device, when):
    element = run(name, device, planted.nan, **when)["mismatches"][0]["samples"][0]
    assert (element["row"], element["column"]) == planted.ELEMENT


@pytest.mark.parametrize(
    ("fault", "arguments", "way"),
    [
        (planted.stuck_bit, {"bit": 30, "value": 1}, "known_answer"),
        (planted.errors_that_cancel, {}, "known_answer"),
        (planted.nan, {"only_random": True}, "repeat"),
    ],
)
def test_a_fault_is_reported_with_its_seed_and_its_first_element(fault, arguments, way):
    faults = run("fp32", "cpu", fault, seed=5, **arguments)["faults"]
    assert re.match(
        r"fp32 matmul differed from .+ in \d+ elements? at \S+Z \(seed 5, round \d\); "
        r"first at row \d, column \d: expected .+, got 0x[0-9a-f]{8}",
        next(each["message"] for each in faults if each["signature"] == f"compute.{way}.fp32"),
    )


def test_a_product_that_writes_nothing_is_found(device, monkeypatch):
    for nth in range(2, 14):
        with monkeypatch.context() as patch:
            planted.lost_write(patch.setattr, nth)
            load = VerifiedLoad(
                NUMBER_TYPES["fp32"], SMALL, torch.device(device), 1, 1, Reporter(print)
            )
            while load.checked["repeat"] <= nth:
                load.run_round(0.005)
            assert load.finish()["wrong"]["repeat"] >= 1, nth


def test_a_repeatable_rounding_error_changes_only_the_digests(name, device):
    clean = run(name, device)
    faulty = run(name, device, planted.flip, only_random=True)
    assert not faulty["mismatches"]
    assert clean["digests"] == run(name, device)["digests"]
    assert len({*clean["digests"], *faulty["digests"], *run(name, device, seed=8)["digests"]}) == 6


def test_known_answers_drive_every_bit_of_every_element_both_ways(name, device):
    number_type, on = NUMBER_TYPES[name], torch.device(device)
    select_arithmetic(number_type)
    for dtype in output_types(number_type, on):
        for seed in range(10):
            answer = KnownAnswer(number_type, dtype, 64, seed)
            product = bits_of(solve(*answer.operands(on), dtype))
            twin = bits_of(solve(*answer.twin_operands(on), dtype))
            assert answer.correct(product) is product
            assert (product ^ twin == np.iinfo(product.dtype).max).all()


@pytest.mark.parametrize(
    ("type_name", "dtype"),
    [
        *((name, number_type.output) for name, number_type in NUMBER_TYPES.items()),
        ("fp16", torch.float32),
        ("bf16", torch.float32),
        ("fp8", torch.float16),
    ],
)
def test_known_answers_are_exact_in_any_order_even_in_the_output_type(type_name, dtype):
    answer = KnownAnswer(NUMBER_TYPES[type_name], dtype, 16, seed=3)
    operands, twins = (
        answer.operands(torch.device("cpu")),
        answer.twin_operands(torch.device("cpu")),
    )
    for order in range(3):
        sums = []
        for a, b in (operands, twins):
            total = torch.zeros(16, 16, dtype=dtype)
            for k in np.random.default_rng(order).permutation(a.shape[1]):
                total += torch.outer(a[:, k].double(), b[:, k].double()).to(dtype)
            sums.append(bits_of(total))
        assert answer.correct(sums[0]) is sums[0]
        assert (sums[0] == ~sums[1]).all()


def test_a_ruined_known_answer_is_mended_to_the_true_one():
    answer = KnownAnswer(NUMBER_TYPES["fp32"], torch.float32, 3072, seed=1)
    true = bits_of(solve(*answer.operands(torch.device("cpu")), torch.float32))
    assert (answer.correct(np.zeros_like(true)) == true).all()


@pytest.mark.parametrize("seed", range(20))
def test_a_clean_run_raises_no_alarm(seed, monkeypatch):
    if seed:  # the first has products of the real size
        monkeypatch.setattr(workload, "shape_for", lambda *_: SMALL)
    sent = []
    results = workload.burn("cpu", seed, Reporter(sent.append), types_of(None), 0.01, window=0.01)
    assert list(results) == types_of(None)
    for result in results.values():
        assert result["wrong"] == {"repeat": 0, "known_answer": 0}
        assert result["checked"]["repeat"] >= 8
        assert result["checked"]["known_answer"] >= 5
    assert {message["event"] for message in sent} == {"finished", "phase", "progress", "speed"}
