"""How much longer `burnin status` takes on a very large campaign than on an empty one.

The large ledger is written through the product's own recording: 10,000 servers take all three
levels, and 2% fail one. It is timed with their tickets open, and again once all are ready.
"""

from __future__ import annotations

import argparse
import random
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from pytest_burnin.campaign import decisions
from pytest_burnin.diagnosis.telemetry.idle_events import Mark
from pytest_burnin.ledger import opening, record_run
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.ledger.eligibility import by_rack, turn_at
from pytest_burnin.ledger.holds import look_for_clusters
from pytest_burnin.ledger.report import Report
from pytest_burnin.results.faults import Finding
from pytest_burnin.results.records import Measurement, PlannedTest, Result
from pytest_burnin.spec.draft import Draft
from pytest_burnin.spec.layer import LEVELS, Level

TARGET_RATIO = 3.0

IN_A_RACK, ON_A_PALLET, GPUS, IN_A_RUN, AT_ONCE = 8, 32, 8, 1024, 64
FAILING = {"l10": 0.014, "l11": 0.004, "l12": 0.002}
GATES = {"l10": 9, "l11": 2, "l12": 2}  # each measures every GPU
PROFILE = Draft("hgx-h100", Path()).freeze()
BURNIN = [sys.executable, "-m", "pytest_burnin.cli"]


def opened(path: Path) -> Ledger:
    ledger = Ledger(path, create=True)
    opening.open_campaign(ledger, PROFILE, "full", 0, simulated=True)
    return ledger


class Scribe:
    """Makes results up, and records them as a run does."""

    def __init__(self, path: Path, servers: int) -> None:
        self.ledger, self.rng, self.measurements = opened(path), random.Random(0), 0
        delivered = {
            f"gpu{n:05}": {
                "rack": f"r{n // IN_A_RACK:04}",
                "position": f"U{5 * (n % IN_A_RACK) + 1}",
                "pallet": f"P-{n // ON_A_PALLET}",
                "serial": f"S{n:09}",
            }
            for n in range(servers)
        }
        opening.deliver(self.ledger, delivered, "")

    def take(self, level: Level, rate: float, whole: bool = False) -> None:
        campaign = self.ledger.campaign
        hosts = turn_at(campaign, level, campaign.servers, bool if whole else None).hosts
        targets: list[tuple[str, list[str]]] = [("cluster", hosts)]
        if level == "l10":
            targets = [(host, []) for host in hosts]
        elif level == "l11":
            racks = by_rack(map(campaign.servers.__getitem__, hosts))
            targets = [(rack, [server.host for server in its]) for rack, its in racks.items()]
        step = IN_A_RUN // (IN_A_RACK if level == "l11" else 1)
        for start in range(0, len(targets), step):
            run = [self.report(level, *each, rate) for each in targets[start : start + step]]
            self.record(level, run, "again" if whole else "turn")

    def record(self, level: Level, reports: list[Report], purpose: str) -> None:
        ledger, number = self.ledger, len(self.ledger.campaign.runs) + 1
        details = {"level": level, "purpose": purpose, "gates": PROFILE.hash, "folder": "nowhere"}
        ledger.add(
            "started", run=number, servers=[h for r in reports for h in r.servers], **details
        )
        for start in range(0, len(reports), AT_ONCE):
            some = reports[start : start + AT_ONCE]
            marks = {host: mark_of(host) for report in some for host in report.servers}
            record_run.record_reports(ledger, number, some, marks)
        with ledger.writing():
            look_for_clusters(ledger)
        ledger.add("ended", run=number, stopped=None, can_resume=False)

    def report(self, level: Level, target: str, members: list[str], rate: float) -> Report:
        rng, hosts, results = self.rng, members or [target], []
        parts = [f"{host} GPU {gpu}" for host in hosts for gpu in range(GPUS)]
        gates = [name for name, gate in PROFILE.gates.items() if gate.level == level]
        for gate in gates[-GATES[level] :]:
            failed = [host for host in hosts if rng.random() < rate / GATES[level]]
            findings = [Finding("fail", gate, "it missed", [f"{host} GPU 3"]) for host in failed]
            test = PlannedTest(
                f"suites/{level}/test_load.py::{gate}[{target}]", target, gate, "", ""
            )
            values = [Measurement(gate, part, rng.gauss(650, 5), "", None, True) for part in parts]
            proven = [host for host in hosts if host not in failed]
            result = Result(test, "fail" if failed else "pass", 0, 0, servers=proven)
            result.findings, result.measurements = findings, values
            results.append(result)
            self.measurements += len(values)
        return Report(target, members, [], [], results, [])

    def bring_everyone_through(self) -> None:
        tickets = [str(ticket.id) for ticket in self.ledger.campaign.open_tickets]
        for ticket in tickets:
            decisions.mark_done(
                self.ledger, [ticket], "reseat", "a technician", "", server_opened=False
            )
        for level in LEVELS:
            self.take(level, 0)
        self.take("l12", 0, whole=True)


def mark_of(host: str) -> Mark | None:
    makeup = {"driver": "570.86", "bios": "2.3", "processor": "Xeon 8480+"}
    for gpu in range(GPUS):
        vbios = "96.00.74" if host.endswith(("0", "3", "7")) else "96.00.89"
        facts = {"serial": f"{host}-{gpu}", "model": "H100", "vbios": vbios}
        makeup |= {f"GPU module {gpu + 1} {key}": value for key, value in facts.items()}
    return Mark(makeup=makeup)


def processor_seconds(ledger: Path, *options: str) -> float:
    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    subprocess.check_output([*BURNIN, "status", "--ledger", str(ledger), *options])
    return used() - before


def write_ledgers(folder: Path, servers: int) -> None:
    opened(folder / "empty.db").close()
    scribe = Scribe(folder / "all ready.db", servers)
    for level in LEVELS:
        scribe.take(level, FAILING[level])
    for name in ("tickets open", "all ready"):
        if name == "all ready":
            scribe.bring_everyone_through()
        else:
            shutil.copy(scribe.ledger.path, folder / f"{name}.db")
        campaign = scribe.ledger.campaign
        print(
            f"{name}: {len(campaign.in_stage('ready')):,} of {servers:,} servers ready, "
            f"{len(campaign.tickets):,} tickets, {scribe.measurements:,} measurements, "
            f"{campaign.event:,} events, {scribe.ledger.path.stat().st_size / 1e6:.0f} MB"
        )
    scribe.ledger.close()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=7)
    args = parser.parse_args()
    names, ratios = ("empty", "tickets open", "all ready"), []
    with tempfile.TemporaryDirectory() as folder:
        write_ledgers(Path(folder), args.servers)
        print(f"processor time, the least of {args.runs} interleaved runs")
        for options in ((), ("--json",)):
            rounds = [
                [processor_seconds(Path(folder, f"{name}.db"), *options) for name in names]
                for _ in range(args.runs)
            ]
            least = [min(each) for each in zip(*rounds, strict=True)]
            for name, seconds in zip(names, least, strict=True):
                ratios.append(seconds / least[0])
                print(
                    f"{' '.join(['status', *options]):15}{name:14}{seconds:6.2f} s{ratios[-1]:6.2f}"
                )
    met = max(ratios) <= TARGET_RATIO
    print(f"target {TARGET_RATIO:g} times: {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
