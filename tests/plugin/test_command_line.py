"""pytest's own options, and ours."""

from machine import HOST

THREE = """
    def test_a(): pass
    def test_b(): assert os.path.exists("mended")
    def test_c(): pass
"""


def test_x_stops_and_lf_reruns_only_the_failure(machine):
    machine.profile()
    machine.checks(THREE)
    stopped = machine.run("test_site.py", "-x")
    assert stopped.code == 1
    assert stopped.outcomes == {"test_a": "pass", "test_b": "fail", "test_c": "skipped"}
    machine.write("mended", "")
    again = machine.run("test_site.py", "--lf")
    assert (again.outcomes, again.verdict) == ({"test_b": "pass"}, "incomplete")


def test_pdb_runs_in_the_head(machine):
    machine.profile()
    machine.checks("def test_a(server):\n    reading = 41\n    assert reading == 42")
    head = machine.start("test_site.py", "--pdb", stdin=-1)
    head.stdin.write("p reading * 3\ncontinue\n")
    run = machine.finish(head)
    assert "123" in run.text
    assert (run.code, run.verdict) == (1, "fail")
    assert not machine.processes()


def test_junitxml_alluredir_steps_and_attachments(machine):
    machine.profile()
    machine.checks("""
        @pytest.fixture(scope="module")
        def shared(evidence):
            evidence.table("sheet", [{"cell": "=1+1", "number": -2}])

        def test_first(shared): pass

        def test_second(shared, server, evidence, record_property, tmp_path):
            record_property("pallet", "P-17")
            with allure.step("outer"), allure.step("inner"):
                allure.attach("hello", name="note", attachment_type=allure.attachment_type.TEXT)
            big = tmp_path / "big.log"
            big.write_text("x" * 3_000_000)
            allure.attach.file(big, name="../../big")
            evidence.series("heat", [(0, 40), (1, 50)], "C")
            server.run("echo", "hi")
            print("said aloud")
            with allure.step("breaks"):
                assert False
    """)
    run = machine.run("test_site.py", "--junitxml=ci/j.xml", "--alluredir=ci/a")
    assert (machine.path / "ci/j.xml").read_text() == (run.folder / "junit.xml").read_text()
    assert run.allure(machine.path / "ci/a") == run.allure()

    outer, breaks = run.allure()["test_second"]["steps"]
    assert (outer["name"], outer["steps"][0]["name"]) == ("outer", "inner")
    assert (outer["status"], breaks["status"]) == ("passed", "failed")
    attached = run.attachments("test_second")
    assert attached["note"] == "hello"
    assert len(attached["../../big"]) == 3_000_000
    assert attached["sheet.csv"].split() == ["cell,number", "'=1+1,-2"]
    assert attached["heat.csv"].split() == ["seconds,C", "0,40", "1,50"]
    assert attached["command-echo.log"].startswith("$ echo hi\nhi\n")
    assert "said aloud" in attached["output.log"]
    assert not list(run.folder.glob("evidence/big*"))

    case = run.junit()["test_second"]
    assert case.find("properties/property[@name='pallet']").get("value") == "P-17"
    assert f"pytest 'test_site.py::test_second[{HOST}]' --burnin-length=smoke --burnin-seed=" in (
        case.find("failure").text
    )


def test_a_conftests_options_reach_the_worker_and_the_repro(machine):
    machine.profile()
    machine.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--disk')")
    machine.checks("def test_a(request): assert False, request.config.getoption('--disk')")
    run = machine.run("--disk", "nvme 7", "test_site.py")
    (failure,) = run.target["failures"]
    again = machine.finish(machine.spawn([run.folder / failure["evidence"] / "repro.sh"]))
    assert failure["message"] == f"{HOST}: nvme 7"
    assert failure["message"] in again.text


def test_site_checks_have_the_same_ids_from_any_folder(machine):
    machine.write("site/p.yaml", "extends: cpu\nchecks: {l10: [checks/test_disk.py]}")
    machine.write("site/checks/test_disk.py", "def test_disk(): pass")
    test_id = f"checks/test_disk.py::test_disk[{HOST}]"
    listed = machine.run("suites/l10", "--burnin-profile=site/p.yaml", "--collect-only", "-q")
    assert test_id in listed.text.splitlines()
    assert not listed.folder.exists()
    assert machine.run(test_id, "--burnin-profile=site/p.yaml").outcomes == {"test_disk": "pass"}


def test_default_folders_are_new_each_time(machine):
    machine.write("pytest.ini", "[pytest]\nburnin = true")
    machine.checks("def test_a(server): pass")
    assert [machine.plain_pytest().code for _ in range(2)] == [0, 0]
    assert len(list(machine.path.glob("burnin-results/*/summary.json"))) == 2
