"""Builds one HTML file from Allure results, with Allure's own command."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path

from pytest_burnin.reports.text import printable

NO_ALLURE = "No page was built: allure is not on the PATH."


def generate(results: Path, page: Path, timeout: float | None = None) -> str | None:
    """Empties the folder `page`, and writes index.html there. Returns why not, as a sentence."""
    if not shutil.which("allure"):
        return NO_ALLURE
    try:
        ran = subprocess.run(
            [
                *("allure", "generate", results.absolute()),
                *("--clean", "--single-file", "-o", page.absolute()),
            ],
            env={**os.environ, "ALLURE_NO_ANALYTICS": "true"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return f"No page was built: allure did not finish in {timeout:g} seconds."
    except OSError as error:
        return f"No page was built: allure cannot be run: {error.strerror}."
    if ran.returncode:
        return printable(f"No page was built: {(ran.stderr or ran.stdout).strip()[-300:]}")
    return None
