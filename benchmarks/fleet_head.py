"""What a fleet costs the head, beside plain pytest on as many empty tests.

One real worker's messages, evidence included, are recorded from a simulated HGX H100 server. Each
stand-in is a shell that replays them under its own name. All of them are connected before any
speaks. Only the head's own process is measured, and likewise plain pytest's.
"""

from __future__ import annotations

import argparse
import fcntl
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

MOST_MEGABYTES = 500
MOST_GROWTH = 12  # for ten times the servers

MEASURED_RUN = """
import resource, sys, pytest
{before}
code = pytest.main(sys.argv[1:])
used = resource.getrusage(resource.RUSAGE_SELF)
print(int(code), used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6)
"""
RECORDING = """
from pytest_burnin.launch import child
decode, recording = child.decode, open("recording", "wb")
child.decode = lambda line: recording.write(line + b"\\n") and recording.flush() or decode(line)
"""
STAND_IN = """
head -n 1 > /dev/null
echo '@burnin {"event": "hello", "hostname": "'"$1"'"}'
echo >> arrived
flock --shared start true
exec sed "s/recorded/$1/g" recording
"""


class Cost(NamedTuple):
    seconds: float  # of CPU
    megabytes: float
    results: int

    @property
    def milliseconds_each(self) -> float:
        return 1000 * self.seconds / self.results


def start_pytest(work: Path, *arguments: str, before: str = "") -> subprocess.Popen[bytes]:
    command = [sys.executable, "-c", MEASURED_RUN.format(before=before), *arguments]
    with (work / "log").open("w") as log:
        return subprocess.Popen(command, cwd=work, stdout=log, stderr=log)


def cost_of(run: subprocess.Popen[bytes], work: Path, results: int) -> Cost:
    run.wait()
    printed = (work / "log").read_text()
    code, *used = printed.splitlines()[-1].split()
    if code != "0":
        sys.exit(f"pytest did not pass:\n{printed[-3000:]}")
    return Cost(*map(float, used), results)


def record(work: Path) -> int:
    """Returns how many results each server has."""
    (work / "one.yaml").write_text("{simulation: {system: hgx-h100}, servers: [recorded]}")
    arguments = ("suites/l10", "--burnin-inventory=one.yaml", "--burnin-out=one")
    cost_of(start_pytest(work, *arguments, before=RECORDING), work, 1)
    return len(
        json.loads((work / "one/summary.json").read_text())["targets"]["recorded"]["results"]
    )


def burn_in(work: Path, servers: int, results_each: int) -> Cost:
    launcher = {"kind": "command", "command": ["sh", "-c", STAND_IN, "sh", "{host}"]}
    hosts = f"gpu[0001-{servers:04}]"
    inventory = {"profile": "hgx-h100", "launcher": launcher, "ramp": "1ms", "servers": [hosts]}
    (work / "fleet.json").write_text(json.dumps(inventory))
    (work / "arrived").write_text("")
    with (work / "start").open("w") as start:
        fcntl.flock(start, fcntl.LOCK_EX)
        run = start_pytest(
            work, "suites/l10", "--burnin-inventory=fleet.json", f"--burnin-out=fleet-{servers}"
        )
        while (work / "arrived").stat().st_size < servers and run.poll() is None:
            time.sleep(0.1)
    cost = cost_of(run, work, servers * results_each)
    targets = json.loads((work / f"fleet-{servers}/summary.json").read_text())["targets"].values()
    written = sum(
        name.endswith("-result.json")
        for name in os.listdir(work / f"fleet-{servers}/allure-results")
    )
    if sum(target["verdict"] == "pass" for target in targets) != servers or written != cost.results:
        sys.exit("results were lost")
    return cost


def plain_pytest(work: Path, tests: int) -> Cost:
    (work / "test_empty.py").write_text(
        f"import pytest\n@pytest.mark.parametrize('n', range({tests}))\ndef test_empty(n): pass\n"
    )
    arguments = ("test_empty.py", "--junitxml=plain.xml", "--alluredir=plain-allure")
    return cost_of(start_pytest(work, *arguments), work, tests)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", type=int, default=1024)
    servers = parser.parse_args().servers
    with tempfile.TemporaryDirectory(prefix="burnin-bench-") as folder:
        work = Path(folder)
        each = record(work)
        megabytes = (work / "recording").stat().st_size / 1e6
        print(f"each server: {each} results, {megabytes:.1f} MB of messages")
        costs = {}
        for name, measure in {
            f"head, {servers // 10} servers": lambda: burn_in(work, servers // 10, each),
            f"head, {servers} servers": lambda: burn_in(work, servers, each),
            "plain pytest": lambda: plain_pytest(work, servers * each),
        }.items():
            costs[name] = cost = measure()
            print(
                f"{name}: {cost.results:,} results, {cost.seconds:.1f} s of CPU, "
                f"{cost.milliseconds_each:.2f} ms each, {cost.megabytes:.0f} MB",
                flush=True,
            )
    few, many, plain = costs.values()
    ratio = many.milliseconds_each / plain.milliseconds_each
    growth = 10 * many.milliseconds_each / few.milliseconds_each
    targets = {
        f"memory {many.megabytes:.0f} MB, under {MOST_MEGABYTES}": many.megabytes < MOST_MEGABYTES,
        f"CPU per result {ratio:.2f} of plain pytest's, at most 1": ratio <= 1,
        f"ten times the servers, {growth:.1f} times the CPU, at most {MOST_GROWTH}": growth
        <= MOST_GROWTH,
    }
    for words, met in targets.items():
        print(f"{words}: {'met' if met else 'MISSED'}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
