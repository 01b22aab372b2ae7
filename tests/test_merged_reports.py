"""`burnin report` over several runs."""

import json

from machine import HOST


def test_a_rerun_hides_no_failure_in_junit_the_summary_or_the_allure_page(machine, need):
    need("allure"), need("java")
    machine.checks("def test_disk(): assert os.path.exists('mended')")
    failed = machine.run("test_site.py")
    machine.write("mended", "")
    passed = machine.run("test_site.py")
    merged = machine.burnin("report", passed.folder, failed.folder, failed.folder)
    merged.folder = machine.path / "burnin-report"

    assert (merged.code, merged.summary["levels"]) == (1, {"l10": {HOST: "fail"}})
    assert {name: case.find("failure") is not None for name, case in merged.junit().items()} == {
        "test_disk (run 1)": True,
        "test_disk (run 2)": False,
    }
    assert len({result["historyId"] for result in merged.allure().values()}) == 2
    assert "repro.sh" in merged.attachments("test_disk (run 1)")
    assert (merged.folder / "allure-report/index.html").stat().st_size > 0

    for arguments, words in (
        ([passed.folder, failed.folder], "never overwritten"),
        (["."], "no run's"),
    ):
        refused = machine.burnin("report", *arguments)
        assert (refused.code, words in refused.text) == (4, True)


def test_an_error_that_a_later_run_cleared_is_no_longer_the_verdict(machine):
    machine.checks("def test_disk(): open('mended')")
    broken = machine.run("test_site.py")
    machine.write("mended", "")
    later = machine.run("test_site.py")
    machine.env["PATH"] = ""
    merged = machine.burnin("report", broken.folder, later.folder, "--out", "both")
    summary = json.loads((machine.path / "both/summary.json").read_text())
    assert (merged.code, summary["levels"]) == (0, {"l10": {HOST: "incomplete"}})
    assert [run["targets"][HOST]["verdict"] for run in summary["runs"]] == ["error", "incomplete"]
    assert "allure is not on the PATH" in merged.text
