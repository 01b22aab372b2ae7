"""A campaign that is driven by the real commands."""

import json
import os
import shutil
import subprocess
from fnmatch import fnmatch

import on_paper
import yaml
from machine import BURNIN, wait_until

from pytest_burnin.ledger.book import Ledger
from pytest_burnin.spec.host_lists import fold

SIGNED = ("--by", "Ada", "--reason", "she looked")
# What each of the demo's faults must be ticketed for. Any other reason is not a find.
DEMO_SIGNATURES = {
    "hot": "slowdown.thermal",
    "bit_flip": "compute.repeat.bf16",
    "narrow_pcie": "pcie.width",
    "off_the_bus": "xid.79",
    "odd_firmware": "firmware.mismatch.vbios",
    "slow_cable": "links.throughput",
    "bad_memory": "memory.errors",
}
# A level keeps its census, its cheapest load and its closing counters.
_LEAST = ("census.missing_gpus", "*firmware.versions", "*all_reduce.errors", "xid.*", "*.counters")


def only(*patterns):
    """A profile's gates, which waive the rest, so that their loads and checks cost nothing."""
    names = list(on_paper.shipped().gates)
    kept = [name for name in names if any(fnmatch(name, p) for p in (*patterns, *_LEAST))]

    def widest(name):
        families = (f"{name[:at]}.*" for at, letter in enumerate(name) if letter == ".")
        return next((f for f in families if not any(fnmatch(k, f) for k in kept)), name)

    return {widest(name): {"waived": "beside the point"} for name in names if name not in kept}


class Driven:
    def __init__(self, machine, prefix=(), plots=False):
        if not plots:
            machine.blank_plots()
        self.machine, self.prefix = machine, list(prefix)
        self.path = machine.path / "ledger.db"
        # Allure would take seconds after each command.
        folders = machine.env["PATH"].split(os.pathsep)
        without = [folder for folder in folders if not shutil.which("allure", path=folder)]
        machine.env["PATH"] = os.pathsep.join(without)

    def simulate(self, servers, faults=(), profile=None, **rest):
        """`servers` are attributes by host list."""
        data = {
            "simulation": {"seed": 1, "faults": list(faults)},
            "servers": [{"hosts": hosts, **attributes} for hosts, attributes in servers.items()],
            **rest,
        }
        if profile is not None:
            self.machine.write("site.yaml", yaml.safe_dump({"extends": "hgx-h100", **profile}))
            data["profile"] = "site.yaml"
        self.machine.write("c.yaml", yaml.safe_dump(data))

    def start(self, *arguments, **options):
        return self.machine.spawn([*self.prefix, *BURNIN, *map(str, arguments)], **options)

    def __call__(self, *arguments, code=0):
        outcome = self.machine.finish(self.start(*arguments))
        assert outcome.code == code
        assert "Traceback" not in outcome.text
        return outcome.text

    def run(self, *arguments, code=0):
        return self("run", "c.yaml", "--length=smoke", *arguments, code=code)

    def json(self, *arguments, code=0):
        outcome = self.machine.finish(self.start(*arguments, "--json", stderr=subprocess.DEVNULL))
        assert outcome.code == code
        return json.loads(outcome.text)

    @property
    def campaign(self):
        ledger = Ledger(self.path, create=True)
        ledger.close()
        return ledger.campaign

    @property
    def stages(self):
        hosts = {}
        for host, server in self.campaign.servers.items():
            hosts.setdefault(server.stage, []).append(host)
        return {stage: fold(its) for stage, its in hosts.items()}

    @property
    def tickets(self):
        """The open ones' numbers, by kind and part."""
        return {(t.kind, t.part.brief.label): t.id for t in self.campaign.open_tickets}

    def runs(self, since=0):
        runs = list(self.campaign.runs.values())[since:]
        return [(run.level, run.purpose, fold(run.servers)) for run in runs]

    def wait_until(self, condition, seconds=240):
        return wait_until(lambda: self.path.exists() and condition(self.campaign), seconds)

    def assert_no_server_was_in_two_runs(self):
        ledger, taken = Ledger(self.path), {}
        for kind, text in ledger.file.ask("SELECT kind, body FROM events ORDER BY id"):
            body = json.loads(text)
            if kind == "started":
                assert taken.keys().isdisjoint(body["servers"])
                taken |= dict.fromkeys(body["servers"], body["run"])
            elif kind == "settled":
                for report in body["reports"]:
                    for host in (host for hosts in report["results"].values() for host in hosts):
                        taken.pop(host, None)
            elif kind == "ended":
                taken = {host: run for host, run in taken.items() if run != body["run"]}
        assert ledger.campaign.runs
