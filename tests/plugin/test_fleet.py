"""Several servers from one command. They are reached by a plain command, which needs no root."""

import json
import os
import pty
import shutil
import signal
import time

import pytest
from hardware import BOARD_OF_FOUR, port, xid

DISK = """
    @pytest.mark.gate("disk.read", min=5, unit="GB/s")
    def test_disk(server, gate, evidence):
        speed = 1 if os.path.exists(f"{BASE}/{server.name}/slow") else 9
        evidence.text("raw", str(speed))
        gate.check(speed)

    def test_other(): pass
"""


def ids_in(run):
    return [r["test"] for target in run.summary["targets"].values() for r in target["results"]]


def test_pytests_ways_of_choosing_tests_work_across_the_fleet(servers):
    servers.checks(DISK)
    (servers.base / "n2/slow").touch()
    whole = servers.run("test_site.py")
    assert (whole.code, len(ids_in(whole))) == (1, 6)
    failed = "test_site.py::test_disk[n2-read]"
    for arguments in (["--lf", "test_site.py"], [failed], ["test_site.py", "-k", "n2 and disk"]):
        again = servers.run(*arguments)
        assert (again.code, ids_in(again)) == (1, [failed]), arguments
    chosen = servers.run("test_site.py", "--burnin-hosts=n[1,3]", "-v")
    assert (chosen.code, list(chosen.verdicts)) == (0, ["n1", "n3"])
    assert "test_disk[n3-read] PASSED" in chosen.text


def test_x_stops_every_server(servers):
    servers.checks("""
    def test_held(server):
        if server.name != "n2":
            hold(server)
        while not all(os.path.exists(f"{BASE}/{other}/notes") for other in ("n1", "n3")):
            time.sleep(0.1)
        raise HardwareFault("broken")
    """)
    run = servers.run("test_site.py", "-x")
    assert (run.code, run.verdicts) == (1, {"n1": "incomplete", "n2": "fail", "n3": "incomplete"})
    servers.assert_nothing_is_left()


def test_with_no_profile_it_is_detected_on_the_servers_that_answer(servers, machine, nvml):
    (machine.path / "site.yaml").unlink()
    servers.fit_gpus("n2", nvml, 2)
    servers.hardware["n2"].set(BOARD_OF_FOUR)
    (servers.base / "n1/profile").write_text("echo 'no route to it' >&2; exit 255")
    run = servers.run("suites/l10/test_census.py")
    assert run.summary["profile"]["name"] == "h100-sxm"
    assert run.of("n1")[1] == {"server.unreachable"} and "n1: no route to it" in run.text
    assert run.verdicts["n2"] == "incomplete"
    assert run.of("n3")[1] == {"driver.broken"}, "it has no GPU, and must not pass as a CPU"


def test_other_code_or_none_on_a_server_is_an_error_that_names_the_fix(servers, machine):
    import pytest_burnin

    copy = servers.base / "n2/site"
    shutil.copytree(os.path.dirname(pytest_burnin.__file__), copy / "pytest_burnin")
    (copy / "pytest_burnin/extra.py").touch()
    servers.export("n2", PYTHONPATH=copy)
    machine.write("empty/pytest_burnin/__init__.py", "")
    servers.export("n3", PYTHONPATH=machine.path / "empty")
    servers.checks("\n    def test_it(): pass")
    run = servers.run("test_site.py")
    assert [run.of(name)[1] for name in servers.names] == [
        set(),
        {"setup.wrong_version"},
        {"setup.not_installed"},
    ]


@pytest.mark.cold("keeper", "agent")
def test_sigterm_stops_every_load_and_the_rest_can_be_resumed_elsewhere(servers, machine):
    servers.checks()
    servers.inventory(max_loaded={"total": 2})
    head = servers.start("test_site.py")
    servers.wait_until_holding("n1", "n2")
    head.send_signal(signal.SIGTERM)
    run = machine.finish(head)
    assert (run.code, run.summary["stopped"]) == (2, "interrupted by SIGTERM")
    assert (run.of("n1")[0], run.of("n3")[0]) == (["pass", "error", "error"], ["error"] * 3)
    run.assert_each_result_is_there_once(9)
    assert not servers.processes()

    servers.release(*servers.names)
    for change in ("--burnin-seed=1", "--burnin-gpus=0", "--burnin-profile=cpu"):
        assert servers.run("test_site.py", f"--burnin-resume={run.folder}", change).code == 4
    before = (run.folder / "journal.jsonl").read_bytes()
    resumed = servers.run("test_site.py", f"--burnin-resume={run.folder}")
    assert (resumed.code, resumed.of("n1")[0], resumed.of("n3")[0]) == (0, *[["pass"] * 3] * 2)
    resumed.assert_each_result_is_there_once(9)
    assert (run.folder / "journal.jsonl").read_bytes() == before


@pytest.fixture
def resume(servers, machine, nvml):
    """Kills a run between its census and its closing counters, and gives what resumes it."""
    for name in servers.names:
        servers.fit_gpus(name, nvml, 1)
        servers.boot(name, "first")
    machine.gpu_profile("h100-sxm", count=1)
    servers.checks("\n    def test_held(server, gpus): hold(server)")
    selection = ("suites/l10/test_census.py", "test_site.py", "suites/l10/test_counters.py")
    head = servers.start(*selection)
    servers.wait_until_holding(*servers.names)
    head.kill()
    servers.assert_nothing_is_left()

    def go_on():
        servers.release(*servers.names)
        return servers.run(*selection, f"--burnin-resume={head.folder}")

    return go_on


def test_a_resumed_run_keeps_its_counter_baselines_and_its_gpus(servers, resume):
    servers.hardware["n2"].set({"uncorrected.0": 1})  # while nobody was watching
    servers.hardware["n3"].set({"batch.0": 7})  # so another UUID
    run = resume()
    assert [run.of(name)[1] for name in servers.names] == [
        set(),
        {"ecc.uncorrected"},
        {"setup.changed_hardware"},
    ]


def test_a_reboot_before_a_resume_loses_the_counters_and_its_noise_condemns_nothing(
    servers, resume
):
    at_link_up = f"pcieport {port(0)}: PCIe Bus Error: severity=Uncorrected (Non-Fatal)"
    for name, line in (("n2", at_link_up), ("n3", xid(0, 48))):
        servers.boot(name, "second")
        servers.hardware[name].log(line)
    counted = f"sys/devices/pci0000:00/{port(0)}/aer_dev_nonfatal"
    servers.hardware["n2"].put(counted, "TOTAL_ERR_NONFATAL 1")
    run = resume()
    assert {f for f in run.findings() if f[0] == "fail"} == {("fail", "xid.48", "n3 GPU 0")}
    lost = {"pcie.uncorrected", "pcie.corrected", "host.machine_checks", "host.memory_corrected"}
    assert {f"{gate}.unmeasured" for gate in lost} <= run.of("n2")[1]
    assert run.of("n1")[1] == set()


def test_no_check_measures_the_head_in_a_servers_name(servers):
    servers.checks("""
    def test_late(fleet, request): request.getfixturevalue("server")

    class TestASitesOwn:
        @pytest.fixture
        def fleet(self): return ["n1"]

        def test_own(self, server, fleet): assert os.environ["LAB_HOST"] == "n1"
    """)
    run = servers.run("test_site.py", "--burnin-hosts=n1")
    assert sorted(run.of("n1")[0]) == ["error", "pass"]
    assert "runs on the head, and cannot take 'server'" in run.text


def test_starts_are_ramped_and_no_feed_carries_more_than_its_share(servers, machine):
    servers.checks("""
    def test_held(server):
        hold(server)
        note(server, "done")
    """)
    feeds = [{"host": "n1", "feed": "A"}, {"host": "n2", "feed": "A"}, {"host": "n3", "feed": "B"}]
    servers.inventory(servers=feeds, max_loaded={"per_feed": 1}, ramp="2s")
    for name in servers.names:
        (servers.base / name / "profile").write_text("echo started $(date +%s.%N) >> $own/notes")
    head = servers.start("test_site.py")
    servers.wait_until_holding("n1", "n3")
    servers.release(*servers.names)
    assert machine.finish(head).code == 0
    n1, n2, n3 = map(servers.notes, servers.names)
    assert n3["started"] - n1["started"] > 1.5
    assert n2["started"] > n1["done"]


def test_past_the_stop_rule_nothing_more_is_started(servers, machine):
    servers.checks("""
    def test_first(server):
        if server.name == "n1":
            while not os.path.exists(f"{BASE}/n2/notes"):
                time.sleep(0.1)
            raise HardwareFault("too hot")
        hold(server)

    def test_same_module(): pass
    """)
    machine.write("test_zlater.py", "def test_next_module(): pass")
    machine.profile(stop={"l10": {"failed_servers": "30%"}})
    servers.inventory(max_loaded=2)
    head = servers.start("test_site.py", "test_zlater.py")
    next(line for line in head.stdout if "first FAIL" in line)
    time.sleep(1)
    servers.release("n2")
    run = machine.finish(head)
    assert run.code == 2
    assert "stop.l10.failed_servers tripped: 1 of 3 servers failed" in run.summary["stopped"]
    assert (run.of("n2")[0], run.of("n3")[0]) == (["pass", "pass", "error"], ["error"] * 3)
    assert not servers.notes("n3")


def test_a_server_that_reboots_under_load_fails_with_its_last_telemetry_and_log(
    servers, machine, nvml
):
    servers.fit_gpus("n1", nvml, 1)
    servers.inventory({"lost_after": "20s"}, servers=["n1"])
    machine.gpu_profile("h100-sxm", count=1)
    servers.checks("""
    def load(report, notes):
        for _ in range(3):
            report.progress("at full power")
            time.sleep(1)
        open(notes, "w").write("holding 0")
        time.sleep(600)

    def test_load(server, gpus): gpus.run(load, notes=f"{BASE}/n1/notes")
    def test_after(): pass
    """)
    head = servers.start("test_site.py")
    servers.wait_until_holding("n1")
    # The clock was set back after the Xid, which came before the run.
    entries = [(0, xid(0, 79), time.time() + 3600), (time.monotonic(), "last words")]
    servers.hardware["n1"].journal({"first": entries})
    servers.boot("n1", "second")
    servers.crash("n1")
    run = machine.finish(head)
    assert run.of("n1") == (["fail", "error"], {"server.rebooted", "run.cut_short"})
    attached = run.attachments("test_load[n1]")
    assert "last words" in attached["previous-boot-kernel.log"]
    assert "GPU 0" in attached["last-telemetry.csv"] and "last-plot.png" in attached
    assert "at full power" in attached["last-progress.log"]


def test_a_sites_own_comparison_of_servers_and_its_repro(servers, machine):
    servers.checks(
        DISK.replace("min=5", "min=0.1")
        + """
    @pytest.mark.gate("fleet.disk.read", max=20, unit="% below the fleet")
    def test_disk_among_servers(fleet, gate): gate.check(fleet.percent_below("disk.read"))
    """
    )
    (servers.base / "n2/slow").touch()
    run = servers.run("test_site.py")
    assert [run.of(name)[1] for name in servers.names] == [set(), {"fleet.disk.read"}, set()]
    (failure,) = run.summary["targets"]["n2"]["failures"]
    assert "1 GB/s, 88.9% below the median of 9 GB/s" in failure["message"]
    assert "1" in run.attachments("test_disk_among_servers[n2-read]")["raw.txt"]
    repro = machine.finish(machine.spawn(["sh", run.folder / failure["evidence"] / "repro.sh"]))
    assert (repro.code, failure["message"] in repro.text) == (1, True)
    assert servers.run("test_site.py", "--lf").of("n2") == (["pass", "fail"], {"fleet.disk.read"})
    alone = servers.run("test_site.py", "-k", "n2")
    assert alone.of("n2") == (["pass", "pass", "skipped"], set())
    too_few = servers.run("test_site.py", "--burnin-hosts=n[1-2]")
    assert too_few.of("n2") == (["pass", "pass", "skipped"], set())


def test_checks_outside_the_current_folder_keep_their_ini_and_options(servers, machine):
    machine.write("../project/pytest.ini", "[pytest]\npythonpath = lib")
    machine.write("../project/lib/helper.py", "FLOOR = 5")
    machine.write(
        "../project/conftest.py", "def pytest_addoption(parser): parser.addoption('--speed')"
    )
    machine.write(
        "../project/checks/test_it.py",
        "from helper import FLOOR\n"
        "def test_it(request): assert int(request.config.option.speed) > FLOOR",
    )
    run = servers.run("../project/checks", "--speed=3", "--burnin-hosts=n1")
    (failure,) = run.summary["targets"]["n1"]["failures"]
    repro = machine.finish(machine.spawn(["sh", run.folder / failure["evidence"] / "repro.sh"]))
    assert (repro.code, failure["message"] in repro.text) == (1, True)


def test_a_run_that_no_server_answered_is_all_errors_and_cannot_be_resumed(servers, machine):
    (machine.path / "site.yaml").unlink()
    servers.inventory({"kind": "command", "command": "false {host}"})
    run = servers.run("suites/l10/test_census.py")
    assert (run.code, set(run.of("n2")[0]), "unfinished" in run.text) == (1, {"error"}, False)
    assert "its profile is a guess" in machine.plain_pytest("--burnin-resume", run.folder).text


def test_a_retest_meets_its_peers_and_its_counters_even_through_a_narrow_resume(machine):
    wrong = {"fault": "wrong_rounding", "hosts": "g3", "gpu": "all"}
    machine.write("c.json", json.dumps({"simulation": {"faults": [wrong]}, "servers": ["g[1-3]"]}))
    level = ("suites/l10", "--burnin-inventory=c.json")
    fleet = machine.run(*level)
    retest = machine.run(*level, "--burnin-hosts=g3", f"--burnin-peers={fleet.folder}")
    assert retest.of("g3")[1] == fleet.of("g3")[1] != set()

    journal = retest.folder / "journal.jsonl"
    events = map(json.loads, journal.read_text().splitlines())
    lost = ("test_power_steps.py", "test_fleet.py")
    kept = [e for e in events if not any(name in str(e.get("test")) for name in lost)]
    journal.write_text("".join(json.dumps(event) + "\n" for event in kept))
    resumed = machine.run(f"--burnin-resume={retest.folder}", "-k", "power_steps")
    assert resumed.of("g3")[1] == fleet.of("g3")[1]
    events = map(json.loads, (resumed.folder / "journal.jsonl").read_text().splitlines())
    again = {e["test"]["gate"] for e in events if e["event"] == "result" and e["attempt"] == 2}
    assert {"steps.errors", "xid.events"} <= again and "memory.errors" not in again


def test_a_fleets_progress_is_a_few_live_lines(servers, machine):
    servers.checks()
    ours, theirs = pty.openpty()
    machine.env["TERM"] = "xterm"
    machine.env.pop("NO_COLOR", None)
    servers.start("test_site.py", stdout=theirs)
    os.close(theirs)
    shown = b""
    while b"3 in test_site.py\x1b[K\x1b[A\x1b[A" not in shown:
        shown += os.read(ours, 4096)
    os.close(ours)
    assert b"0 servers waiting, 3 running, 0 through" in shown
