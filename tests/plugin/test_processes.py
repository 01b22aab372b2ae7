"""Locks, -n, deadlines, and what is left when a run is stopped or killed."""

import json
import os
import pty
import signal
import time

import pytest
from machine import HOST, wait_until

from pytest_burnin.results.journal import read_journal

# A warm fork takes its children with it, which would hide those that the product leaves behind.
leaves_nothing = pytest.mark.cold("agent", "workloads")

ENDLESS = """
    def endless(report):
        import subprocess
        subprocess.Popen(["sleep", "600"], start_new_session=os.path.exists("escape"))
        if os.path.exists("faulty"):
            report.fault("site.flip", "a bit flipped")
        report.progress("still going")
        open("loading", "w").close()
        time.sleep(600)

    @pytest.fixture
    def tidy():
        yield
        open("tidied", "w").close()

    def test_before(): pass
    def test_load(gpus, tidy): gpus.run(endless)
    def test_after(): pass
"""


def start_endless_load(machine, **options):
    machine.profile()
    machine.checks(ENDLESS)
    head = machine.start("test_site.py", **options)
    wait_until((machine.path / "loading").exists)
    return head


@pytest.mark.parametrize(
    "number",
    [
        pytest.param(signal.SIGINT, marks=pytest.mark.cold, id="SIGINT"),
        pytest.param(signal.SIGTERM, marks=leaves_nothing, id="SIGTERM"),
    ],
)
def test_a_signal_stops_the_load_and_the_reports_are_still_written(machine, number):
    machine.write("escape", "")
    head = start_endless_load(machine, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    head.send_signal(number)
    run = machine.finish(head)
    assert not machine.processes()
    assert (run.code, run.verdict) == (2, "error")
    assert run.summary["stopped"] == f"interrupted by {number.name}"
    assert run.outcomes == {"test_before": "pass", "test_load": "error", "test_after": "error"}
    assert len(run.junit()) == len(run.allure()) == 3
    assert (machine.path / "tidied").exists()


def test_a_fault_seen_before_an_interrupt_keeps_its_evidence_and_its_repro(machine):
    machine.profile(types=["fp64", "fp32"], lengths={"compute_per_type": "3s"})
    machine.plant("stuck_bit", bit=3, value=1, only_in="float32")
    head = machine.start("suites/l10/test_compute.py")
    journal = head.folder / "journal.jsonl"
    wait_until(lambda: journal.exists() and '"event": "fault"' in journal.read_text())
    time.sleep(0.5)
    head.terminate()
    run = machine.finish(head)
    assert (run.code, run.verdict) == (2, "fail")
    attached = run.attachments("fault_seen[compute.known_answer.fp32]")
    assert f"test_known_answers[{HOST}-fp32]" in attached["repro.sh"]
    assert "'row': 3, 'column': 5" in attached["burn-workload.log"]
    assert "cut short" in attached["burn-counters.csv"]


def test_a_missed_gate_stands_though_the_teardown_hangs(machine):
    machine.profile(lengths={"check_timeout": "2s"})
    machine.checks("""
        @pytest.fixture
        def mounted():
            yield
            time.sleep(600)

        @pytest.mark.gate("disk.read", min=5, unit="GB/s")
        def test_disk(gate, mounted): gate.check(0.1)
    """)
    run = machine.run("test_site.py")
    assert (run.verdict, run.signatures()) == ("fail", {"disk.read"})


@leaves_nothing
def test_a_killed_head_leaves_no_load_and_its_journal_keeps_the_fault(machine):
    machine.write("faulty", "")
    head = start_endless_load(machine)
    journal = head.folder / "journal.jsonl"
    wait_until(lambda: "site.flip" in journal.read_text())
    head.kill()
    wait_until(lambda: not machine.processes(), seconds=15)
    with journal.open("a") as file:
        file.write('{"event": "resu')
    run = read_journal(head.folder)
    assert run.verdict(HOST) == "fail"
    assert [result.outcome for result in run.results(HOST)] == ["pass", "fail", "error", "error"]
    for _ in range(2):  # the second time must double nothing
        machine.env["PATH"] = ""
        rebuilt = machine.burnin("report", head.folder)
    rebuilt.folder = head.folder
    assert (rebuilt.code, rebuilt.verdict, rebuilt.summary["stopped"]) == (
        1,
        "fail",
        "the run did not end",
    )
    assert len(list(head.folder.glob("allure-results/*-result.json"))) == len(rebuilt.junit()) == 4


@leaves_nothing
@pytest.mark.parametrize(
    ("module", "signature"),
    [("pytest_burnin.plugin.worker", "worker.lost"), ("pytest_burnin.agent", "agent.lost")],
)
def test_a_killed_helper_costs_one_test_and_condemns_nothing(machine, module, signature):
    head = start_endless_load(machine)
    (helper,) = machine.processes(module)
    helper.kill()
    run = machine.finish(head)
    assert run.outcomes == {"test_before": "pass", "test_load": "error", "test_after": "pass"}
    assert run.signatures("errors") == {signature}
    wait_until(lambda: not machine.processes(), seconds=15)


def test_a_run_under_way_logs_its_progress_journals_each_result_and_keeps_others_out(machine):
    first = start_endless_load(machine)
    lines = (first.folder / "journal.jsonl").read_text().splitlines()
    assert [json.loads(line)["event"] for line in lines[:3]] == ["plan", "planned", "result"]
    line = next(line for line in first.stdout if "still going" in line)
    assert line.startswith(f"[burn-in] {HOST} test_site.py ")

    machine.write("test_other.py", "def test_grab(server): pass")
    refused = machine.run("test_other.py")
    assert (refused.verdict, refused.signatures("errors")) == ("error", {"server.locked"})
    first.kill()
    assert machine.run("test_other.py").outcomes == {"test_grab": "pass"}


@leaves_nothing
def test_a_hung_check_meets_its_deadline_but_a_long_load_does_not(machine):
    machine.profile(lengths={"check_timeout": "3s"})
    machine.checks("""
        def test_hangs():
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            time.sleep(600)
        def test_polls_for_ever(server):
            while True: server.run("sleep", "0.2")
        def test_waits(server): server.run("sleep", "5")
    """)
    run = machine.run("test_site.py")
    assert list(run.outcomes.values()) == ["error", "error", "pass"]
    assert run.signatures("errors") == {"check.timeout"}
    assert not machine.processes()


def test_under_n_gpu_tests_run_side_by_side_and_the_whole_server_load_alone_and_once(machine):
    machine.profile(count=2)
    machine.checks("""
        def note(text):
            with open("events", "a") as file:
                print(text, file=file)

        def meet(name, others):
            note(name)
            while open("events").read().split().count(name) < others:
                time.sleep(0.02)
            return 1

        @pytest.fixture(scope="module")
        def load(gpus):
            return gpus.run(meet, name="whole", others=2, timeout=60)

        def test_each(gpu, server): gpu.run(meet, name="each", others=2, timeout=60)
        def test_one(load): assert list(load.values()) == [1, 1]
        def test_two(load): pass
    """)
    run = machine.run("test_site.py", "-n", "2")
    assert list(run.outcomes.values()) == ["pass"] * 4
    assert (machine.path / "events").read_text().split() == ["whole", "whole", "each", "each"]


def test_workloads_start_together_and_without_the_servers_settings_of_torch_and_openmp(machine):
    machine.env |= {"OMP_WAIT_POLICY": "ACTIVE", "TORCH_BLAS_PREFER_CUBLASLT": "1"}
    machine.profile(count=2)
    machine.checks("""
        if os.environ.get("BURNIN_DEVICE") == "CPU-1":
            time.sleep(2)
            open("slow-one-ready", "w").close()

        def look(): return os.path.exists("slow-one-ready")
        def test_barrier(gpus): assert list(gpus.run(look).values()) == [True, True]

        def settings():
            names = "OMP_WAIT_POLICY", "TORCH_DISABLE_NATIVE_JIT", "TORCH_BLAS_PREFER_CUBLASLT"
            return [os.environ.get(name) for name in names]

        def test_settings(gpus): assert gpus[0].run(settings) == ["PASSIVE", "1", None]
    """)
    assert machine.run("test_site.py").outcomes == {"test_barrier": "pass", "test_settings": "pass"}


def test_progress_is_redrawn_in_place_on_a_terminal(machine):
    ours, theirs = pty.openpty()
    machine.env["TERM"] = "xterm"
    machine.env.pop("NO_COLOR", None)
    start_endless_load(machine, stdout=theirs)
    os.close(theirs)
    shown = b""
    while shown.count(b"CPU 0: still going\x1b[K\x1b[A") < 2:
        shown += os.read(ours, 4096)
    os.close(ours)
    assert b"[burn-in]" not in shown
