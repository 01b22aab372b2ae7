"""What the plugin costs a project that does not use it.

Whole pytest runs vary by more than the cost, so this times the plugin's own work inside them:
its import, and each of its hooks.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

TARGET_MILLISECONDS = 10.0

TIMED_RUN = """
import sys, time, pytest

began = time.perf_counter()
from pytest_burnin.plugin import entry
spent = time.perf_counter() - began

class Timer:
    def pytest_plugin_registered(self, plugin, manager):
        if plugin is entry:
            for caller in manager.get_hookcallers(entry):
                for hook in caller.get_hookimpls():
                    if hook.plugin is entry:
                        hook.function = timed(hook.function)

def timed(function):
    def call(*args):
        global spent
        start = time.perf_counter()
        try:
            return function(*args)
        finally:
            spent += time.perf_counter() - start
    return call

entry.pytest_addoption = (lambda real: lambda parser: timed(real)(parser))(entry.pytest_addoption)
assert pytest.main(["-q", "-W", "ignore"], plugins=[Timer()]) == 0
print(1000 * spent, 1000 * (time.perf_counter() - began))
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--tests", type=int, default=100)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        source = "".join(f"def test_{number}(): pass\n" for number in range(args.tests))
        Path(folder, "test_unrelated.py").write_text(source)
        printed = [
            subprocess.check_output([sys.executable, "-c", TIMED_RUN], cwd=folder, text=True)
            for _ in range(args.runs)
        ]
    timings = [[float(word) for word in text.split()[-2:]] for text in printed]
    ours = statistics.median(spent for spent, _ in timings)
    share = statistics.median(spent / whole for spent, whole in timings)
    met = ours < TARGET_MILLISECONDS
    print(f"{ours:.1f} ms, {share:.1%} of a run of {args.tests} empty tests")
    print(f"target {TARGET_MILLISECONDS:g} ms: {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
