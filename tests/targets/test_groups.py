"""The `rack` and `cluster` fixtures, and what a shared result means for each server."""

import subprocess
import time

from machine import wait_until

RACKS = [{"hosts": "n[1-2]", "rack": "Row 1/A"}, {"host": "n3", "rack": "r2"}]
ONLY_OURS = {"rack.*": {"waived": "not the subject"}, "*firmware.*": {"waived": "not the subject"}}
PATIENCE = {"lost_after": "24s"}  # a failing verdict waits 12 s for other losses, and no less
WAITING_LOAD = """
    def wait(report):
        open(f"{BASE}/{os.environ['LAB_HOST']}/notes", "w").write("holding 0")
        while not os.path.exists(f"{BASE}/n1/released"):
            time.sleep(0.1)
        report.wait_for_others()
        return 0

    @pytest.mark.gate("site.load", max=0, unit="faults")
    def test_load(rack, gate):
        gate.check(rack.load(wait))

    def test_after(rack):
        rack.wait_for_the_lost()
        assert [server.name for server in rack] == ["n1", "n3"]
"""


def only_site_checks(servers, source, **rest):
    servers.checks(source)
    gates = ONLY_OURS
    servers.machine.profile(checks={"l11": ["test_site.py"]}, gates=gates, **rest)


def test_a_shared_failure_names_its_server_and_spares_the_others(servers):
    servers.inventory(servers=RACKS)
    only_site_checks(
        servers,
        """
    @pytest.mark.gate("site.odd", max=0, unit="faults")
    def test_odd(rack, gate):
        said = rack.run("sh", "-c", "echo $LAB_HOST")
        gate.check({s: int(result.stdout.strip() == "n2") for s, result in said.items()})
    """,
    )
    run = servers.run("suites/l11")
    assert (run.code, run.verdicts) == (1, {"Row-1-A": "fail", "r2": "pass"})
    assert run.servers == {"n1": "pass", "n2": "fail", "n3": "pass"}
    (failure,) = run.summary["servers"]["n2"]["failures"]
    assert (failure["signature"], failure["parts"]) == ("site.odd", ["n2"])
    evidence = run.folder / failure["evidence"]
    assert "echo $LAB_HOST" in (evidence / "n2-command-sh.log").read_text()

    again = subprocess.run(
        ["sh", evidence / "repro.sh"], env=servers.machine.env, capture_output=True, text=True
    )
    assert again.returncode == 1
    assert "n2: 1 faults odd" in again.stdout
    assert "n3" not in again.stdout
    servers.assert_nothing_is_left()


def test_a_fault_in_each_counts_though_the_check_ignores_it(servers):
    only_site_checks(
        servers,
        """
    def test_careless(rack):
        def look(server):
            assert server.name != "n2", "it is odd"

        rack.each(look)
    """,
    )
    run = servers.run("suites/l11")
    assert run.servers == {"n1": "pass", "n2": "fail", "n3": "pass"}


def test_a_librarys_assertion_fails_no_server_and_the_checks_own_does(servers):
    only_site_checks(
        servers,
        """
    import unittest

    def odd():
        assert os.environ["LAB_HOST"] != "n2", "it is odd"

    def test_library(rack):
        rack.each(lambda _: unittest.TestCase().assertEqual(1, 2))

    def test_workload(rack):
        rack.load(odd)
    """,
    )
    run = servers.run("test_site.py")
    assert [(*what, part[:2]) for *what, part in run.findings()] == [("fail", "assertion", "n2")]
    assert run.of("r1") == (["error", "fail"], {"check.exception", "assertion"})


def test_a_fault_of_the_whole_blames_no_server_and_passes_none(servers):
    only_site_checks(
        servers,
        """
    @pytest.mark.gate("site.draw", max=10, unit="kW")
    def test_draw(rack, gate):
        gate.check(4 * len(rack))
    """,
    )
    run = servers.run("suites/l11")
    assert run.verdicts == {"r1": "fail"}
    assert set(run.servers.values()) == {"incomplete"}

    short = servers.run("suites/l11", "--burnin-hosts=n[1-2]")
    assert (short.code, short.verdicts) == (0, {"r1": "incomplete"})
    assert short.servers == {"n1": "pass", "n2": "pass"}


def test_a_server_that_gave_no_value_or_no_answer_is_no_pass(servers):
    servers.export("n3", PYTHONHOME="/nowhere")
    only_site_checks(
        servers,
        """
    @pytest.mark.gate("site.first", max=0, unit="faults")
    def test_first(rack, gate):
        gate.check({rack[0]: 0})
    """,
    )
    run = servers.run("suites/l11")
    assert run.servers == {"n1": "pass", "n2": "incomplete", "n3": "error"}
    assert run.verdicts == {"r1": "error"}

    (servers.base / "n3/profile").write_text("")
    resumed = servers.machine.plain_pytest(f"--burnin-resume={run.folder}")
    assert run.servers == {"n1": "pass", "n2": "incomplete", "n3": "incomplete"}
    assert (resumed.code, run.verdicts) == (0, {"r1": "incomplete"})


def test_what_goes_wrong_on_one_server_counts_against_it_however_the_check_is_written(servers):
    only_site_checks(
        servers,
        """
    def test_unread(rack):
        rack.run("sh", "-c", "[ $LAB_HOST != n1 ]")

    @pytest.mark.gate("site.asserted", max=0, unit="faults")
    def test_asserted(rack, gate):
        def look(server):
            assert server.name != "n2", "bad disk"
        gate.check(rack.each(look, on=["n1", "n2", "n3"]).map(lambda _: 0))

    @pytest.mark.gate("site.named", max=0, unit="faults")
    def test_by_name(rack, gate):
        gate.check({server.name: int(server.name == "n3") for server in rack})
    """,
    )
    run = servers.run("suites/l11")
    assert run.findings() == {
        ("error", "command.failed", "n1"),
        ("fail", "assertion", "n2"),
        ("fail", "site.named", "n3"),
    }
    servers.machine.env["PATH"] = ""  # no Allure page
    merged = servers.machine.burnin("report", run.folder, "--out=merged")
    assert "L11 n[2-3]: FAIL\nL11 n1: ERROR" in merged.text


def test_a_sites_job_runs_on_servers_that_lack_its_file(lab):
    lab.checks(
        """
    def add_ranks(rank):
        import torch
        total = torch.tensor(rank + 1)
        torch.distributed.all_reduce(total)
        return int(total)

    def test_job(cluster):
        assert list(cluster.job(add_ranks, on=[cluster["n1"], cluster["n3"]]).values()) == [3, 3]
    """
    )
    run = lab.run("test_site.py")
    assert run.summary["level"] == "l12"
    assert run.by_gate("cluster") == {None: "pass"}
    lab.assert_nothing_is_left()


def test_a_server_that_reboots_under_load_fails_and_the_rest_go_on(servers):
    servers.inventory(PATIENCE)
    only_site_checks(servers, WAITING_LOAD)
    process = servers.start("suites/l11")
    servers.wait_until_holding("n1", "n2", "n3")
    servers.boot("n2", "second")
    servers.crash("n2")
    servers.release("n1")
    run = servers.machine.finish(process)
    assert run.servers == {"n1": "pass", "n2": "fail", "n3": "pass"}
    assert ("fail", "server.rebooted", "n2") in run.findings()


def test_a_feed_that_also_takes_an_idle_server_fails_none(servers):
    servers.inventory(PATIENCE)
    only_site_checks(servers, WAITING_LOAD.replace("load(wait)", "load(wait, on=['n1', 'n2'])"))
    process = servers.start("suites/l11")
    servers.wait_until_holding("n1", "n2")
    time.sleep(8)  # so the last reply of n3 is older than "the same moment"
    for name in ("n2", "n3"):
        servers.boot(name, "second")
        servers.crash(name)
    journal = process.folder / "journal.jsonl"
    wait_until(lambda: journal.read_text().count("standing of n2") > 1, 120)  # it has been judged
    servers.release("n1")
    run = servers.machine.finish(process)
    assert run.servers == {"n1": "pass", "n2": "error", "n3": "incomplete"}
    assert ("error", "server.lost_with_others", "n2") in run.findings()


def test_a_server_that_was_lost_when_the_run_stopped_must_answer_for_it_on_resuming(servers):
    servers.inventory(PATIENCE)
    only_site_checks(servers, WAITING_LOAD)
    process = servers.start("suites/l11")
    servers.wait_until_holding("n1", "n2", "n3")
    servers.export("n2", PYTHONHOME="/nowhere")
    servers.crash("n2")
    wait_until(lambda: "standing of n2" in (process.folder / "journal.jsonl").read_text())
    process.terminate()
    run = servers.machine.finish(process)
    servers.boot("n2", "second")
    servers.export("n2", PYTHONHOME="")
    servers.release("n1")
    servers.machine.plain_pytest(f"--burnin-resume={run.folder}")
    assert run.servers == {"n1": "pass", "n2": "fail", "n3": "pass"}
    assert run.findings() == {("fail", "server.rebooted", "n2")}


def test_a_check_that_hangs_in_its_own_code_meets_its_deadline(servers):
    source = "\n    def test_it(rack): rack.each(lambda _: time.sleep(600))"
    only_site_checks(servers, source, lengths={"check_timeout": "5s"})
    assert servers.run("test_site.py").findings() == {("error", "check.timeout", "r1")}
    servers.assert_nothing_is_left()


def test_every_level_freezes_the_same_profile(machine):
    machine.write(
        "test_a.py",
        "import pytest\n@pytest.mark.gate('a.x', min=1, unit='u')\ndef test_a(gate): gate.check(3)",
    )
    machine.write(
        "test_b.py",
        "import pytest\n@pytest.mark.gate('b.x', min=1, unit='u')\ndef test_b(gate): gate.check(3)",
    )
    machine.profile(checks={"l10": "test_a.py", "l12": "test_b.py"}, gates={"a.x": {"min": 2}})
    first, second = machine.run("test_a.py"), machine.run("test_b.py")
    assert (first.outcomes, second.outcomes) == ({"test_a[x]": "pass"}, {"test_b[x]": "pass"})
    assert (first.summary["level"], second.summary["level"]) == ("l10", "l12")
    assert first.summary["profile"] == second.summary["profile"]
