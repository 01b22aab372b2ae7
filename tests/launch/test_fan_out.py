"""Many calls at once, and the barrier that servers' threads share."""

import threading
from functools import partial

import pytest

from pytest_burnin.launch.fan_out import fan_out
from pytest_burnin.targets.barrier import Barrier


def test_all_calls_run_at_once_on_daemon_threads_and_answer_in_order():
    meeting = threading.Barrier(20)

    def call(key):
        meeting.wait(60)
        return key, threading.current_thread().daemon

    answers = fan_out({key: partial(call, key) for key in range(20)})
    assert list(answers.values()) == [(key, True) for key in range(20)]
    assert fan_out({}) == {}


def test_no_more_threads_are_used_than_allowed():
    threads = fan_out(dict.fromkeys(range(200), threading.current_thread), most_at_once=3)
    assert len(threads) == 200
    assert len(set(threads.values())) <= 3


def test_an_exception_is_raised_only_when_the_other_calls_have_ended():
    made = []
    with pytest.raises(ZeroDivisionError):
        fan_out({"bad": lambda: 1 / 0, "good": lambda: made.append("good")}, most_at_once=1)
    assert made == ["good"]


def test_ctrl_c_waits_for_no_call_and_starts_no_other():
    released, threads, made = threading.Event(), [], []

    def slow():
        threads.append(threading.current_thread())
        released.wait(60)

    def interrupt(busy, _seconds):
        assert busy == ["slow", "next"]
        if threads:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fan_out({"slow": slow, "next": lambda: made.append("next")}, 1, interrupt)
    released.set()
    threads[0].join()
    assert not made


def test_a_barrier_opens_each_time_that_all_who_remain_have_arrived():
    released = []
    barrier = Barrier("abc", released.append)
    barrier.arrive("a")
    barrier.arrive("b")
    assert not released
    barrier.leave("c")
    assert sorted(released) == ["a", "b"]
    barrier.arrive("a")
    assert len(released) == 2
    barrier.arrive("b")
    assert sorted(released) == ["a", "a", "b", "b"]
