"""Burn-ins through a real sshd and a real Slurm, and what can go wrong with them."""

import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
from machine import wait_until

from pytest_burnin.launch import launcher as launcher_module
from pytest_burnin.launch.launcher import launcher_for
from pytest_burnin.spec.inventory import Inventory, LauncherSpec

PATIENCE = {"lost_after": "8s", "dead_after": "30s"}
UNHARMED = (["pass"] * 3, set())
ONE_TEST_LOST = ["pass", "error", "pass"]


def set_link(lab, name, state):
    subprocess.run(["ip", "-n", lab.lab[0], "link", "set", f"to-{name}", state], check=True)


@pytest.mark.long
@pytest.mark.cold("keeper", "agent")
def test_l10_over_ssh_with_a_repro_that_works_from_the_head_and_on_the_server(lab, machine):
    machine.write("site/conftest.py", "import pytest\n@pytest.fixture\ndef floor(): return 7")
    machine.write("site/only_in_a_workload.py", "ANSWER = 42")
    machine.write("site/job.fio", "[read]")
    machine.write(
        "site/test_disk.py",
        """
        import pytest

        def answer():
            from only_in_a_workload import ANSWER
            return ANSWER

        @pytest.mark.gate("disk.read", min=5, unit="GB/s")
        def test_disk(server, gpus, gate, floor):
            assert server.read("site/job.fio") == "[read]"
            assert list(gpus.run(answer).values()) == [42]
            gate.check(1 if server.run("hostname").stdout == "n2\\n" else floor)
        """,
    )
    machine.profile(checks={"l10": ["site/test_disk.py"]})
    lab.inventory({"send": "site/job.fio"})
    lab.plant("n3", {"fault": "stuck_bit", "bit": 3, "value": 1, "only_in": "float32"})
    run = lab.run("suites/l10")
    assert (run.code, run.verdicts) == (1, {"n1": "pass", "n2": "fail", "n3": "fail"})
    assert run.of("n2")[1] == {"disk.read"}
    assert "compute.known_answer.fp32" in run.of("n3")[1]
    run.assert_each_result_is_there_once(3 * len(run.of("n1")[0]))
    labels = run.allure()["test_disk[n2-read]"]["labels"]
    assert {"name": "suite", "value": "r1"} in labels
    assert "'row': 3" in run.attachments("test_known_answers[n3-fp32]")["burn-workload.log"]
    lab.assert_nothing_is_left()
    assert not list(lab.base.glob("*/tmp/*"))

    script = run.folder / run.summary["targets"]["n2"]["failures"][0]["evidence"] / "repro.sh"
    command = re.search(r"or: +pytest (.*)", (script.parent / "failure.txt").read_text())[1]
    ssh = lab.on_head("ssh", "-F", lab.lab[1], "n2", "sh")
    with script.open() as copied:
        repros = [
            machine.finish(
                machine.spawn(lab.on_head(sys.executable, "-m", "pytest", *shlex.split(command)))
            ),
            machine.finish(machine.spawn(lab.on_head("sh", script), cwd="/")),
            machine.finish(machine.spawn(ssh, stdin=copied)),
        ]
    for repro in repros:
        assert (repro.code, "n2: 1 GB/s read, gate is at least 5" in repro.text) == (1, True)


def test_l10_through_slurm_with_a_drained_node(lab, slurm):
    lab.inventory({"kind": "slurm", "partition": "gpu"})
    slurm("scontrol", "update", "nodename=n3", "state=drain", "reason=bad fan")
    run = lab.run("suites/l10")
    assert (run.code, run.verdicts) == (1, {"n1": "pass", "n2": "pass", "n3": "error"})
    assert set(run.of("n3")[0]) == {"error"}
    assert "n3: Slurm has it as drained (bad fan)" in run.text
    run.assert_each_result_is_there_once(3 * len(run.of("n1")[0]))
    lab.assert_nothing_is_left()
    wait_until(lambda: not slurm("squeue", "-h").strip())


def test_a_cancelled_slurm_job_condemns_nobody_and_a_short_limit_is_refused(lab, slurm, machine):
    lab.checks()
    lab.inventory({"kind": "slurm", "partition": "gpu", "options": "--time=1"})
    refused = lab.run("test_site.py")
    assert (refused.code, refused.folder.exists()) == (4, False)

    lab.inventory({"kind": "slurm", "partition": "gpu"})
    head = lab.start("test_site.py")
    lab.wait_until_holding("n1", "n2", "n3")
    slurm("scancel", "--nodelist=n2")
    lab.release("n1", "n3")
    run = machine.finish(head)
    assert (run.of("n1"), run.of("n3")) == (UNHARMED, UNHARMED)
    assert (run.verdicts["n2"], run.of("n2")[0][:2]) == ("error", ["pass", "error"])
    run.assert_each_result_is_there_once(9)
    lab.assert_nothing_is_left()


@pytest.mark.cold("keeper", "worker", "agent")
def test_a_killed_worker_and_a_frozen_one_cost_one_test_each(lab, machine):
    lab.checks()
    lab.inventory(PATIENCE)
    head = lab.start("test_site.py")
    lab.wait_until_holding("n1", "n2", "n3")
    lab.processes("n2", "plugin.worker")[0].kill()
    lab.processes("n3", "plugin.worker")[0].suspend()
    lab.release("n1")
    run = machine.finish(head)
    assert run.of("n1") == UNHARMED
    assert run.of("n2") == run.of("n3") == (ONE_TEST_LOST, {"worker.lost"})
    run.assert_each_result_is_there_once(9)
    lab.assert_nothing_is_left()


def test_a_hung_check_and_a_link_that_is_cut_and_mended_condemn_nobody(lab, machine):
    lab.checks("""
    def test_before(): pass
    def test_held(server):
        if server.name == "n3":
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            time.sleep(600)
        if server.name == "n2":
            hold(server)
    def test_after(server): pass
    """)
    machine.profile(lengths={"check_timeout": "12s"})
    lab.inventory(PATIENCE)
    head = lab.start("test_site.py")
    lab.wait_until_holding("n2")
    set_link(lab, "n2", "down")
    wait_until(lambda: list(head.folder.glob("evidence/n2/*held*/*.log")))
    set_link(lab, "n2", "up")
    run = machine.finish(head)
    assert run.of("n1") == UNHARMED
    assert run.of("n2") == (ONE_TEST_LOST, {"server.lost"})
    assert run.of("n3") == (ONE_TEST_LOST, {"check.timeout"})
    assert "came back without a reboot" in run.text
    lab.assert_nothing_is_left()


def test_ssh_bears_silence_for_as_long_as_lost_after_says(lab, monkeypatch):
    monkeypatch.setattr(launcher_module, "_KEEP_ALIVE_SECONDS", 1)

    def log_in(lost_after):
        spec = LauncherSpec(options=f"-F {lab.lab[1]}", lost_after=lost_after)
        command = launcher_for(Inventory([], spec)).command("n1", ["sh", "-c", "echo in; cat"])
        ssh = lab.machine.spawn(lab.on_head(*command), stdin=subprocess.PIPE, stderr=None)
        assert ssh.stdout.readline() == "in\n"
        return ssh

    hasty, patient = log_in("1s"), log_in("60s")
    set_link(lab, "n1", "down")
    assert hasty.wait(30) == 255
    time.sleep(1.5)  # their keep-alives are not in step
    set_link(lab, "n1", "up")
    assert patient.communicate("still there", timeout=60)[0] == "still there"


@pytest.mark.long
@pytest.mark.parametrize(
    ("cut", "verdict", "signature"),
    [(["n2"], "fail", "server.dead"), (["n2", "n3"], "error", "server.lost_with_others")],
)
def test_a_server_that_stays_dead_fails_unless_others_went_too(
    lab, machine, cut, verdict, signature
):
    lab.checks()
    lab.inventory({"lost_after": "6s", "dead_after": "3s"})
    head = lab.start("test_site.py")
    lab.wait_until_holding("n1", "n2", "n3")
    for name in cut:
        set_link(lab, name, "down")
    lab.release(*{"n1", "n3"} - set(cut))
    run = machine.finish(head)
    assert run.of("n1") == UNHARMED
    for name in cut:
        assert run.of(name)[0] == ["pass", verdict, "error"]
        assert signature in run.of(name)[1]
    run.assert_each_result_is_there_once(9)
    lab.assert_nothing_is_left(60)  # behind the cut, the load stops by itself


def test_after_a_killed_head_the_loads_stop_and_the_run_is_resumed(lab, machine):
    machine.write("test_first.py", "def test_done(server): server.run('true')")
    lab.checks("""
    def load(report, released, faulty):
        if faulty:
            report.fault("site.flip", "seen once")
        while not os.path.exists(released):
            report.progress("loading")
            time.sleep(0.1)

    def test_quick(server, burnin): note(server, f"seed-{burnin.seed}")

    def test_load(server, gpus):
        released = f"{BASE}/{server.name}/released"
        faulty = server.name == "n2" and not os.path.exists(released)
        gpus.run(load, released=released, faulty=faulty)
    """)
    lab.release("n1")
    head = lab.start("test_first.py", "test_site.py")
    journal = head.folder / "journal.jsonl"
    finished = re.compile(r'"event": "result", "test": \{"id": "test_site.py::test_load\[n1\]')
    wait_until(lambda: journal.exists() and finished.search(journal.read_text()), 120)
    wait_until(lambda: "site.flip" in journal.read_text() and lab.processes("n3", "workloads"))
    busy = machine.plain_pytest("--burnin-resume", head.folder)
    assert (busy.code, "still going on" in busy.text) == (4, True)
    head.kill()
    lab.assert_nothing_is_left()

    machine.env["PATH"], path = "", machine.env["PATH"]  # no Allure page
    rebuilt = machine.burnin("report", head.folder)
    machine.env["PATH"], rebuilt.folder = path, head.folder
    assert rebuilt.verdicts == {"n1": "incomplete", "n2": "fail", "n3": "error"}
    rebuilt.assert_each_result_is_there_once(10)

    lab.release("n2", "n3")
    before = {name: lab.notes(name) for name in lab.names}
    resume = lab.on_head(sys.executable, "-m", "pytest", "--burnin-resume", head.folder)
    resumed = machine.finish(machine.spawn(resume))
    resumed.folder = head.folder
    assert (resumed.code, resumed.summary["stopped"]) == (1, None)
    assert resumed.of("n1") == resumed.of("n3") == UNHARMED
    assert sorted(resumed.of("n2")[0]) == ["fail", "pass", "pass", "pass"]
    resumed.assert_each_result_is_there_once(10)
    assert lab.notes("n1") == before["n1"], "a finished module is not run again"
    assert lab.notes("n3").keys() == before["n3"].keys(), "the seed is the same"
    assert lab.notes("n3") != before["n3"]


def test_a_full_disk_on_the_head_or_on_a_server_loses_no_result(lab, machine):
    lab.checks("""
    def test_before(): pass
    def test_bulky(evidence): evidence.data("dump", os.urandom(2**20))
    @pytest.mark.gate("disk.read", min=5, unit="GB/s")
    def test_after(server, gate): gate.check(1 if server.name == "n2" else 9)
    """)
    tiny = f"mount -t tmpfs -o size=4k none {lab.base}/n3/tmp"  # in the login's own namespace
    (lab.base / "n3/profile").write_text(
        f'[ -n "$OWN" ] || OWN=1 exec unshare -m "$0" "$@"\n{tiny}\n'
    )
    machine.write("ballast.txt", "x" * 9000)
    lab.inventory({"send": "ballast.txt"})
    small = 'mkdir small && mount -t tmpfs -o size=512k none small && exec "$@"'
    command = [sys.executable, "-m", "pytest", "test_site.py", "--burnin-out=small/run"]
    command += ["--burnin-inventory=c.yaml", "--burnin-profile=site.yaml", "--junitxml=copy.xml"]
    run = machine.finish(machine.spawn(lab.on_head("sh", "-c", small, "sh", *command)))
    assert "could not be written to" in run.text and "No space left on device" in run.text
    run.folder = Path(re.search(r"They are in (\S+),", run.text)[1])
    assert (run.code, run.of("n1")) == (1, UNHARMED)
    assert run.of("n2") == (["pass", "pass", "fail"], {"disk.read"})
    assert run.of("n3") == (["error"] * 3, {"setup.no_space"})
    assert "evidence could not be stored" in run.summary["targets"]["n1"]["notes"][0]
    run.assert_each_result_is_there_once(9)
    assert len(run.junit(machine.path / "copy.xml")) == 9
    lab.assert_nothing_is_left()
