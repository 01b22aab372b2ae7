"""The Slurm launcher against a real Slurm, and the estimate that it is given."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from machine import wait_until

from pytest_burnin.diagnosis.run_time import seconds_for
from pytest_burnin.launch import slurm as slurm_module
from pytest_burnin.launch.child import Child, attend, stop
from pytest_burnin.launch.slurm import SlurmLauncher
from pytest_burnin.results.faults import CannotJudge
from pytest_burnin.spec.draft import Draft

MINUTE, HOUR = 60, 3600
ECHO = "import sys\nfor line in sys.stdin: print(line, end='', flush=True)"
FROZEN = "import time; print(input(), flush=True); time.sleep(600)"


@pytest.fixture
def head(slurm, hosts, machine, monkeypatch, need):
    """This process's Slurm commands run on the lab's head."""
    for name in ("srun", "sinfo", "squeue", "scontrol"):
        wrapper = machine.write(
            f"bin/{name}", f'#!/bin/sh\nexec ip netns exec {hosts[0]} {need(name)} "$@"\n'
        )
        wrapper.chmod(0o755)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_CONF", machine.env["SLURM_CONF"])
    return lambda words: slurm(*words.split())


def launcher(options="", **placement):
    return SlurmLauncher(sys.executable, placement or {"partition": "gpu"}, options.split())


def refusal(launcher, each, whole=0):
    with pytest.raises(CannotJudge) as caught:
        launcher.reserve(each, whole)
    return str(caught.value)


def limit_given(launcher, each):
    launcher.reserve(each, 100 * each)
    asking = launcher.command("n1", ["sh", "-c", "scontrol show job $SLURM_JOB_ID"])
    # The job's PATH has the wrappers too, and they lead back to the head.
    return subprocess.check_output(asking, text=True).partition("TimeLimit=")[2].split()[0]


def test_a_time_limit_is_refused_or_raised(head, monkeypatch):
    assert limit_given(launcher(), HOUR) == "UNLIMITED"
    for options in ("--time=30", "--time 0:30:00", "-t29:01", "-t 2-0 -t 0-0:30", "--time-min=30"):
        said = refusal(launcher(options), HOUR)
        assert "is 30m00s, and a server needs 1h00m; raise it to 60 minutes" in said
    assert "write minutes" in refusal(launcher("--time=1h"), HOUR)
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_TIMELIMIT", "5")
        assert "SLURM_TIMELIMIT is 5m00s" in refusal(launcher(), HOUR)
        assert limit_given(launcher("-t 1-1"), HOUR) == "1-01:00:00"

    head("scontrol update partition=gpu MaxTime=2:00:00 DefaultTime=10")
    assert "gpu allows a job 2h00m, and a server needs 3h00m" in refusal(launcher(), 3 * HOUR)
    assert "queue for ever" in refusal(launcher("-t 0"), HOUR)
    limits = [limit_given(launcher(), each * MINUTE) for each in (5, 60, 110)]
    assert limits == ["00:10:00", "01:30:00", "02:00:00"]
    launcher("-p other").reserve(3 * HOUR, 3 * HOUR)
    head("scontrol update partition=other MaxTime=1")
    assert "partition other allows a job 1m00s" in refusal(launcher(account="a"), HOUR)

    create = "scontrol create reservation users=root duration=90 flags=ignore_jobs"
    head(f"{create} reservation=now starttime=now nodes=n2")
    head(f"{create} reservation=later starttime=now+1day nodes=n3")
    reserved = launcher(partition="gpu", reservation="now")
    reserved.reserve(HOUR, HOUR)
    assert "and the run needs 2h00m; have it extended" in refusal(reserved, HOUR, 2 * HOUR)
    assert "starts in 2" in refusal(launcher("--reservation later"), HOUR)
    assert "not found" in refusal(launcher("--reservation none"), HOUR)

    job = head("salloc --no-shell -pgpu -wn1 -t90").partition("allocation ")[2].split()[0]
    monkeypatch.setenv("SLURM_JOB_ID", job)
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n1")
    launcher().reserve(HOUR, HOUR)
    said = refusal(launcher(), HOUR, 2 * HOUR)
    assert "this allocation has 1h" in said and "the run needs 2h00m" in said


def test_long_lines_pass_and_no_ending_leaves_a_job(head, monkeypatch):
    monkeypatch.setenv("SLURM_LABELIO", "1")
    endings = {
        "n1": (ECHO, Child.hang_up),
        "n2": (FROZEN, Child.kill),
        "n3": (FROZEN, lambda child: child.signal(signal.SIGKILL)),
    }
    children = [
        Child(launcher().command(host, [sys.executable, "-c", source]))
        for host, (source, _) in endings.items()
    ]
    try:
        message = {"text": "é" * 2**20}
        for child in children:
            child.send(message)
        while not all(child.messages for child in children):
            attend(children)
            assert all(child.returncode is None for child in children)
        assert all(child.messages[0] == message for child in children)
        for child, (_, end) in zip(children, endings.values(), strict=True):
            end(child)
        wait_until(lambda: not head("squeue --noheader"), 30)
    finally:
        stop(children)


def test_only_slurms_word_on_a_node_is_its_fate(head, hosts, monkeypatch):
    asked, folder = launcher(), hosts[1].parent
    assert asked.fate("n1", "srun: error: *** JOB 1 ON n1 CANCELLED DUE TO PREEMPTION ***") is None
    head("scontrol create reservation users=root starttime=now duration=9 flags=maint nodes=ALL")
    head("scontrol update nodename=n1 state=down reason=cables")
    for host in ("n2", "n3"):
        os.kill(int((folder / host / "slurmd.pid").read_text()), signal.SIGKILL)
    head("scontrol update nodename=n3 state=noresp")
    head("scontrol update nodename=n3 state=down reason=silence")
    assert asked.fate("n3", "") is None  # the last answer is still kept

    time.sleep(3)  # Slurm sees a reboot only in a later whole second than the node's last answer
    as_n2 = ["ip", "netns", "exec", hosts[0].replace("head", "n2"), "unshare", "--uts", "sh", "-c"]
    subprocess.run([*as_n2, "hostname n2; /usr/sbin/slurmd -b >/dev/null 2>&1"], check=True)
    monkeypatch.setattr(slurm_module, "_FATES_KEPT_SECONDS", 0)
    asked = launcher()
    wait_until(lambda: asked.fate("n2", "") == "rebooted")
    assert [asked.fate(host, "") for host in ("n1", "n3", "n9")] == [None, "silent", None]

    monkeypatch.setattr(slurm_module, "_ASK_BRIEFLY_SECONDS", 0.5)
    os.kill(int((folder / "slurmctld.pid").read_text()), signal.SIGSTOP)
    assert asked.fate("n3", "") is None


def test_the_estimate_follows_the_selected_gates():
    profile = Draft("hgx-h100", Path()).freeze()

    def minutes(*gates):
        return seconds_for(profile, "full", gates) / MINUTE

    assert minutes("census.missing_gpus", "pcie.replays", "host.memory_corrected") < 2
    assert 30 < minutes("compute.tflops.bf16", "compute.repeat.bf16", "thermal.core") < 35
    assert 7 * 30 < minutes("thermal.core") < 8 * 30
    assert 56 / 6 < minutes("pairs.errors") < 12
    assert 6 * 60 < minutes(*profile.gates) < 8 * 60
    assert 2 * MINUTE < seconds_for(profile, "smoke", profile.gates) < 6 * MINUTE
