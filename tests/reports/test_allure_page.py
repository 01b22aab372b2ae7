"""The real Allure generator builds the report, and a browser reads it as a technician would."""

import contextlib
import os
import subprocess

import psutil
from machine import HOST, program, wait_until
from playwright.sync_api import expect, sync_playwright

from pytest_burnin.reports import allure as allure_page


def test_a_failure_is_found_by_signature_and_by_server_with_its_attachments(machine, need):
    allure, chromium = need("allure"), need("chromium", "chromium-browser", "google-chrome")
    need("java")
    machine.profile(count=3, checks={"l10": ["test_site.py"]})
    machine.checks('''
        def test_bug():
            """<img src=x onerror="document.title='ran'">"""
            raise KeyError("<script>document.title='ran'</script>")
    ''')
    machine.plant("flip", on="CPU-1", bit=22, nth=3)
    run = machine.run("suites/l10")
    report = machine.path / "report"
    subprocess.run(
        [allure, "generate", run.folder / "allure-results", "--single-file", "-o", report],
        env=os.environ | {"ALLURE_NO_ANALYTICS": "true"},
        check=True,
    )

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1500, "height": 1100}, offline=True)
        expect.set_options(timeout=30_000)
        page.goto((report / "index.html").as_uri())
        expect(page.get_by_text("the workloads ran on the CPU")).to_be_visible()
        page.screenshot(path=machine.path / "overview.png")

        page.get_by_role("link", name="Categories").first.click()
        page.get_by_text("error: check.exception").click()
        page.get_by_text("the check raised KeyError").click()
        page.get_by_text(f"test_bug[{HOST}]").click()
        expect(page.get_by_text("Do not repair it")).to_be_visible()
        expect(page.get_by_text("<img src=x")).to_be_visible()
        expect(page.get_by_text("fail: compute.repeat.fp32")).to_be_visible()
        assert page.title() != "ran"

        page.get_by_role("link", name="Suites").first.click()
        for group in ("L10", "no rack", HOST, f"test_products_repeat[{HOST}-fp32]"):
            page.get_by_text(group, exact=True).first.click()
        expect(page.get_by_text(f"{HOST} CPU 1 (").first).to_contain_text("row 3, column 5")
        expect(page.get_by_text("Send the part to repair")).to_be_visible()
        page.screenshot(path=machine.path / "failure.png")
        for attachment, content in {
            "repro.sh": "--burnin-seed=",
            "wrong-elements.csv": "0x00400000",
            "burn-counters.csv": "load_average",
            "burn-workload.log": "[finished]",
        }.items():
            page.get_by_text(attachment, exact=True).click()
            expect(page.get_by_text(content).filter(visible=True).last).to_be_visible()
        browser.close()


def test_an_allure_that_hangs_is_ended_with_all_that_it_started(tmp_path, monkeypatch):
    program(tmp_path, "allure", f"sleep 20 & echo $! > {tmp_path}/java; wait")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(allure_page, "_SECONDS", 1)
    assert "did not finish" in allure_page.generate(tmp_path / "results", tmp_path / "page")
    with contextlib.suppress(psutil.NoSuchProcess):
        java = psutil.Process(int((tmp_path / "java").read_text()))
        wait_until(lambda: java.status() == psutil.STATUS_ZOMBIE, 10)
