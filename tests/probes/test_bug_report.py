"""`nvidia-bug-report.sh` is run once on a server whose GPU has failed, and can harm no result."""

import base64
import gzip
import json
import os
import signal
import subprocess
import sys
import time
import zipfile

import psutil
import pytest
from hardware import Hardware
from machine import HOST, program, wait_until
from test_privileged import SUDO, account  # noqa: F401

from pytest_burnin.nvidia.bug_report import take_bug_report
from pytest_burnin.probes import host, privileged

SCRIPT = "nvidia-bug-report.sh"
# As NVIDIA's does, it appends one gzip member after another in its working folder.
WRITING = 'echo "$1 as $(id -u) in $PWD" | gzip -c >> nvidia-bug-report.log.gz; echo Running'
ONLY_AS_ROOT = '[ $(id -u) = 0 ] || { echo "ERROR: Please run it as root."; exit 1; }'
CHECKS = """
    import pytest
    from pytest_burnin import HardwareFault

    def did(what):
        with open({diary!r}, "a") as file:
            print(what, file=file)

    def lose(gpu, signature="gpu.lost"):
        raise HardwareFault("it is gone", signature=signature, parts=[str(gpu)])
"""


class Server:
    def __init__(self, machine, nvml):
        self.machine, self.diary = machine, machine.path / "diary"
        self.diary.touch()
        machine.fit_gpus(nvml, 2)
        machine.gpu_profile("h100-sxm", 2)
        self.script(WRITING)

    def script(self, body):
        program(self.machine.hardware.tools, SCRIPT, f"echo report >> {self.diary}\n{body}")

    def checks(self, **files):
        header = CHECKS.format(diary=str(self.diary))
        return [str(self.machine.write(f"{n}.py", header + s).name) for n, s in files.items()]

    @property
    def happened(self):
        return self.diary.read_text().split()


@pytest.fixture
def server(machine, nvml):
    return Server(machine, nvml)


def report_in(run, host=HOST):
    folder = run.folder / "evidence" / host
    note, log = folder / "nvidia-bug-report.json", folder / "nvidia-bug-report.log.gz"
    text = gzip.decompress(log.read_bytes()).decode() if log.exists() else None
    return text, json.loads(note.read_text())["problem"] if note.exists() else None


def test_it_is_taken_once_between_files_and_reaches_the_bundle(machine, server):
    noise = "head -c 3000000 /dev/urandom | base64 | gzip >> nvidia-bug-report.log.gz"
    server.script(f"{WRITING}; {noise}")
    files = server.checks(
        test_a="""
    def test_a_drive(server): raise HardwareFault("slow", signature="nvme.read")
    """,
        test_b="""
    def test_first(gpus): did("first"); lose(gpus[0])
    def test_same_load(gpus): did("same")
    """,
        test_c="""
    def test_later(gpus): did("later"); lose(gpus[1], "xid.79")
    """,
    )
    machine.gpu_profile("h100-sxm", 2, checks={"l10": files})
    run = machine.run(*files, "--burnin-ledger=ledger.db", "--burnin-length=smoke")
    assert server.happened == ["first", "same", "report", "later"]
    assert list(run.outcomes.values()) == ["fail", "fail", "pass", "fail"]
    text, problem = report_in(run)
    flag, *_, folder = text.splitlines()[0].split()
    assert (flag, problem) == ("--safe-mode", "") and len(text) > 4_000_000
    assert not os.path.exists(folder)

    said = machine.burnin("repair", "bundle", HOST).text
    assert "bug report" not in said and SCRIPT not in said
    logs = []
    for path in machine.path.glob("ticket-*.zip"):
        with zipfile.ZipFile(path) as archive:
            logs += [archive.read(name) for name in archive.namelist() if name.endswith(".gz")]
    assert [gzip.decompress(log).decode() for log in logs] == [text] * 2  # not the drive's

    (run.folder / f"evidence/{HOST}/nvidia-bug-report.log.gz").unlink()
    said = machine.burnin("repair", "bundle", "2", "--out=again.zip").text
    assert f"There is no {SCRIPT} output: nvidia-bug-report.log.gz is gone from run 1" in said


def test_a_shipped_checks_bundle_reruns_it_without_the_sites_files(machine, server):
    own = server.checks(
        test_a="""
    @pytest.mark.gate("site.thing", min=1, unit="things")
    def test_thing(server, gate): gate.check(1)
    """
    )
    machine.gpu_profile("h100-sxm", 3, checks={"l10": own})
    census = "suites/l10/test_census.py::test_every_gpu_is_present"
    machine.run(census, "--burnin-ledger=ledger.db", "--burnin-length=smoke")
    assert "Missing" not in machine.burnin("repair", "bundle", HOST, "--out=b.zip").text
    with zipfile.ZipFile(machine.path / "b.zip") as archive:
        archive.extractall(machine.path.parent / "vendor")
    (machine.path / own[0]).unlink()
    (script,) = machine.path.parent.glob("vendor/*/repro/repro.sh")
    env = machine.env | {"BURNIN_PYTHON": sys.executable}
    again = machine.finish(machine.spawn(["sh", script], env=env))
    assert again.code == 1 and "FAIL census.missing_gpus" in again.text


def test_it_waits_for_the_workers_on_other_gpus(machine, server):
    files = server.checks(
        test_a="""
    def test_each(gpu):
        did("check")
        if gpu.index == 0: lose(gpu)
    """
    )
    closing = "suites/l10/test_counters.py::test_no_ecc_error"
    run = machine.run(*files, closing, "-n2")
    assert server.happened == ["check", "check", "report"]
    assert report_in(run)[1] == ""


def test_the_inventory_can_turn_it_off(machine, server):
    machine.write("c.yaml", "{launcher: {kind: local, bug_report: false}, servers: [g1]}")
    files = server.checks(test_a="\n    def test_first(gpus): lose(gpus[0])\n")
    run = machine.run(*files, "--burnin-inventory=c.yaml")
    assert run.verdicts == {"g1": "fail"}
    assert (server.happened, report_in(run, "g1")) == ([], (None, None))


def test_results_are_safe_while_it_hangs(machine, server):
    server.script("sleep 600")
    files = server.checks(test_a="\n    def test_first(gpus): lose(gpus[0])\n")
    head = machine.start(*files)
    wait_until(lambda: server.happened)
    head.send_signal(signal.SIGINT)
    run = machine.finish(head)
    assert (run.verdict, run.signatures()) == ("fail", {"gpu.lost"})
    assert "stopped while the script was running" in report_in(run)[1]
    wait_until(lambda: not machine.processes(), 20)


def test_in_a_rack_only_blamed_servers_are_asked(machine, servers, nvml):
    diary = machine.path / "diary"
    for name in servers.names:
        servers.fit_gpus(name, nvml, 1)
        program(servers.hardware[name].tools, SCRIPT, f"echo {name} >> {diary}; {WRITING}")
    machine.write(
        "test_a.py",
        CHECKS.format(diary=str(diary))
        + """
    def test_rack(rack):
        gone = HardwareFault("gone", signature="gpu.lost", parts=[str(rack["n1"].gpus[0])])
        rack.set_aside(rack["n1"], gone.findings)
        lose(rack["n2"].gpus[0])
    """,
    )
    machine.write(
        "test_b.py", CHECKS.format(diary=str(diary)) + "\n    def test_next(rack): did('next')\n"
    )
    machine.gpu_profile("h100-sxm", 1, checks={"l11": ["test_a.py", "test_b.py"]})
    run = servers.run("test_a.py", "test_b.py")
    assert diary.read_text().split() == ["n1", "next", "n2"]  # n2 still had partners
    assert (run.servers["n1"], run.servers["n2"]) == ("fail", "fail")
    assert [report_in(run, name)[1] for name in servers.names] == ["", "", None]
    servers.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("script", "kept", "problem"),
    [
        ("echo half | gzip > nvidia-bug-report.log.gz; sleep 613", b"half\n", "given 1 seconds"),
        ("echo no gzip > nvidia-bug-report.log", b"no gzip\n", ""),
        ("echo ERROR: no room; exit 1", b"", "failed: ERROR: no room"),
        ("true", b"", "failed: it gave no answer"),
        (None, b"", "is not on the PATH"),
    ],
    ids=["hangs", "plain", "fails", "silent", "absent"],
)
def test_what_goes_wrong_is_said(tmp_path, monkeypatch, script, kept, problem):
    if script:
        program(tmp_path / "odd name", SCRIPT, script)
    elif os.path.exists(f"/usr/bin/{SCRIPT}"):
        pytest.skip("this machine has the real script")
    monkeypatch.setenv("PATH", str(tmp_path / "odd name"))
    monkeypatch.setattr(privileged, "BUG_REPORT_SECONDS", 1)
    reply = take_bug_report([], lambda: time.sleep(0.01))
    assert gzip.decompress(base64.b64decode(reply["log"])) == kept
    assert problem in reply["problem"] and bool(problem) == bool(reply["problem"])
    wait_until(
        lambda: all(
            p.info["cmdline"] != ["sleep", "613"] for p in psutil.process_iter(["cmdline"])
        ),
        5,
    )


def test_another_account_needs_the_line_that_doctor_prints(machine, account):  # noqa: F811
    def take():
        asking = (
            "import json, time; from pytest_burnin.nvidia.bug_report import take_bug_report;"
            f"print(json.dumps(take_bug_report({SUDO}, lambda: time.sleep(0.01))))"
        )
        said = machine.finish(machine.spawn([*account.words, sys.executable, "-c", asking]))
        return json.loads(said.text)

    program(machine.hardware.tools, SCRIPT, f"{ONLY_AS_ROOT}\n{WRITING}")
    refused = take()["problem"]
    account.allow()
    line = account.sudoers.read_text().splitlines()[-1]
    assert "a password is required" in refused and refused.endswith(line)
    subprocess.run(["/usr/sbin/visudo", "-c", "-s", "-f", account.sudoers], check=True)
    reply = take()
    assert gzip.decompress(base64.b64decode(reply["log"])).startswith(b"--safe-mode as 0 in ")

    (machine.hardware.tools / SCRIPT).chmod(0o777)
    account.sudoers.write_text("")
    assert "this account could replace it" in take()["problem"]


MFT = ("mst", "mlxlink", "resourcedump", "mlxreg")
HGX_B200 = {"capability": [10, 0], "c2c": False, "nvlinks": 18, "fabric": True}


@pytest.mark.parametrize(
    ("tools", "vpd", "gpu", "is_taken"),
    [
        (MFT, "SMDL=SW_MNG", None, False),
        (MFT, None, HGX_B200, False),
        (MFT, None, {**HGX_B200, "capability": None}, False),
        ((), "SMDL=SW_MNG", HGX_B200, True),
        (MFT, "ConnectX-7", HGX_B200, True),
        (MFT, None, {**HGX_B200, "c2c": True}, True),
        (MFT, None, {**HGX_B200, "capability": [9, 0]}, True),
    ],
    ids=["root", "not root", "a lost GPU", "no tools", "a VM", "GB200", "H100"],
)
def test_it_is_left_to_a_person_where_it_would_erase_a_switchs_log(
    tmp_path, monkeypatch, tools, vpd, gpu, is_taken
):
    hardware = Hardware(tmp_path)
    hardware.pci_device("0000:05:00.0", "0x15b3", "0x020700", **({"vpd": vpd} if vpd else {}))
    for name in tools:
        program(hardware.tools, name, "true")
    program(hardware.tools, SCRIPT, f"touch {tmp_path}/ran; {WRITING}")
    monkeypatch.setattr(host, "ROOT", hardware.root)
    monkeypatch.setenv("PATH", str(hardware.tools))
    reply = take_bug_report([], lambda: time.sleep(0.01), *([[gpu]] if gpu else []))
    assert (tmp_path / "ran").exists() == bool(reply["log"]) == is_taken
    assert ("by hand" in reply["problem"]) != is_taken
