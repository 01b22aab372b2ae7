"""What heads, workers and the `burnin` command leave undone when they start."""

import subprocess
import sys

LISTING = """
import sys, pytest
import pytest_burnin.plugin.entry as entry
code = pytest.main(["suites/l10", "--collect-only", "--burnin-hosts=a", "--burnin-profile=cpu"])
rewritten = [
    name
    for name, module in sys.modules.items()
    if name.startswith(("pytest_burnin.", "suites.")) and "@py_builtins" in vars(module)
]
assert code == 0 and "suites.l10.test_memory" in rewritten, rewritten
assert all(name.startswith("suites.") for name in rewritten), rewritten

import pytest_burnin.plugin.worker.__main__
from pytest_burnin.cli.main import app
app(["status", "--help"], standalone_mode=False)
assert "pytest_burnin.cli.status" in sys.modules and "pytest_burnin.cli.run" not in sys.modules
app(["--help"], standalone_mode=False)
assert not {"httpx", "rich", "torch", "matplotlib"} & sys.modules.keys()
"""


def test_only_checks_are_rewritten_and_slow_libraries_wait_until_they_are_needed(tmp_path):
    command = [sys.executable, "-c", LISTING]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
