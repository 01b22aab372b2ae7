"""The pure rules."""

from dataclasses import replace

import pytest

from pytest_burnin.diagnosis.crashes.crash_cause import Ending, explain
from pytest_burnin.diagnosis.measurements.limits import judge
from pytest_burnin.diagnosis.measurements.tflops import Window, steady_tflops, worst_tflops
from pytest_burnin.diagnosis.measurements.vote import vote
from pytest_burnin.results.records import Limit

PEERS = [668, 670, 675, 680, 684, 688, 690]


@pytest.mark.parametrize(
    ("value", "sentence"),
    [
        (512, "512 TFLOP/s bf16, gate is at least 600; the other seven ran 668 to 690"),
        (599.96, "599.96 TFLOP/s bf16, gate is at least 600; the other seven ran 668 to 690"),
        (
            612,
            "612 TFLOP/s bf16, 10% below its peers, gate is at most 7%; "
            "the other seven ran 668 to 690",
        ),
        (633, None),
    ],
)
def test_speed_against_the_floor_and_the_peers(value, sentence):
    miss = judge(value, PEERS, Limit(min=600, below_peers=7), "TFLOP/s", "bf16")
    assert (miss and miss.sentence) == sentence


def test_one_fast_peer_does_not_condemn_the_rest():
    assert judge(668, [*PEERS[1:], 900], Limit(below_peers=7), "TFLOP/s", "bf16") is None


def test_speed_ignores_the_opening_peak_and_the_worst_window_shows_a_dip():
    speeds = [800, 800, 600, 600, 300, 600, 600, 600]
    windows = [Window(ended, 1, speed * 1e12) for ended, speed in enumerate(speeds, 1)]
    assert (steady_tflops(windows), worst_tflops(windows)) == (550, 300)


def test_a_dip_early_in_a_long_load_is_not_taken_for_warm_up():
    windows = [Window(t, 10, (300 if t == 70 else 600) * 1e13) for t in range(10, 1800, 10)]
    assert worst_tflops(windows) == 300


def test_votes():
    tallies = vote({"a": "xyz", "b": "xyq", "c": "xw", "d": "xy"})
    assert tallies["c"].lost == [(1, "a")]
    assert (tallies["a"].agreed, tallies["a"].tied, tallies["a"].lost) == (2, [2], [])
    assert vote({"a": "x", "b": "x", "c": "y", "d": "y"})["a"].tied == [0]
    assert vote({"a": "x"})["a"].agreed == 0


@pytest.mark.parametrize(
    ("text", "started", "shipped", "severity"),
    [
        ("CUDA error: an illegal memory access was encountered", True, True, "fail"),
        ("CUDA error: an illegal memory access was encountered", True, False, "error"),
        ("CUDA error: unspecified launch failure", True, False, "fail"),
        ("CUDA error: uncorrectable ECC error encountered", False, True, "fail"),
        ("CUDA error: unknown error", False, True, "error"),
        ("CUDA out of memory", True, True, "error"),
        ("Error 802: system not yet initialized", False, True, "error"),
    ],
)
def test_which_cuda_errors_condemn_a_gpu(text, started, shipped, severity):
    ending = replace(Ending.raised(text), started=started, seconds=3)
    assert explain(ending, shipped).severity == severity


@pytest.mark.parametrize(
    ("what", "said"), [("tokens", "8111 tokens/s, gate"), ("decode", "8111 tokens/s decode, gate")]
)
def test_a_miss_does_not_repeat_a_word_of_its_unit(what, said):
    assert judge(8111, [], Limit(min=9000), "tokens/s", what).sentence.startswith(said)
