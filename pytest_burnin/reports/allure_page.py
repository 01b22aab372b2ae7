"""Builds one HTML file from Allure results, with Allure's own command."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from pytest_burnin.launch.child import Child, Stopwatch, attend, stop
from pytest_burnin.reports.messages import printable

NO_ALLURE = "No page was built: allure is not on the PATH."

_SECONDS = 600.0
_SECONDS_FOR_EACH_FILE = 0.01  # a fleet's results are many


def generate(results: Path, page: Path) -> str | None:
    """Empties the folder `page`, and writes index.html there. Returns why not, as a sentence."""
    if not shutil.which("allure"):
        return NO_ALLURE
    seconds = _SECONDS + _SECONDS_FOR_EACH_FILE * sum(1 for _ in results.glob("*"))
    argv = ["allure", "generate", str(results.absolute())]
    argv += ["--clean", "--single-file", "-o", str(page.absolute())]
    try:
        allure = Child(
            argv, env={**os.environ, "ALLURE_NO_ANALYTICS": "true"}, bound=True, speaks=False
        )
    except OSError as error:
        return f"No page was built: allure cannot be run: {error.strerror}."
    try:
        allure.hang_up()
        taken = Stopwatch()
        while allure.returncode is None:
            if taken.seconds() > seconds:
                return f"No page was built: allure did not finish in {seconds:.0f} seconds."
            attend([allure])
    finally:
        stop([allure])  # with the Java that it has started
    if allure.returncode:
        said = allure.log or allure.output.decode(errors="replace")
        return printable(f"No page was built: {said.strip()[-300:]}")
    return None
