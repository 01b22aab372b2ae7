"""The real checks, runner, agent and pynvml over the stand-in driver, all in this process.

There is no head, and a load is a site's function that the agent calls. So it suits what is judged
from the driver's answers, and not a shipped workload, a hang, NVML's events or the reports.
"""

import base64
import contextlib
import ctypes
import importlib
import inspect
import io
import json
import runpy
import time
import unittest
import warnings
from collections import deque
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
from machine import HOST, Machine, Outcome

from pytest_burnin.agent import supervisor
from pytest_burnin.agent.__main__ import Agent
from pytest_burnin.diagnosis.crashes.assertions import RunningCheck
from pytest_burnin.diagnosis.crashes.crash_cause import Ending
from pytest_burnin.launch.child import attend, stop
from pytest_burnin.launch.launcher import Launcher
from pytest_burnin.launch.messages import decode, encode
from pytest_burnin.launch.protocols.worker import record_in
from pytest_burnin.loads import load_of
from pytest_burnin.nvidia.nvml import queries, sampler
from pytest_burnin.plugin import pytest_private
from pytest_burnin.plugin.worker import fixtures
from pytest_burnin.plugin.worker.runner import RUNNER, Runner
from pytest_burnin.plugin.worker_config import Assignment
from pytest_burnin.preflight.profile_detection import fit_to_server
from pytest_burnin.probes import host
from pytest_burnin.reports.messages import failure_text
from pytest_burnin.reports.summary import write_summary
from pytest_burnin.reports.terminal import closing_lines
from pytest_burnin.results.faults import Fault, NotApplicable
from pytest_burnin.results.records import Gap, Plan, PlannedTest
from pytest_burnin.results.run import Run
from pytest_burnin.spec import gates
from pytest_burnin.spec.draft import Draft
from pytest_burnin.targets.connection import Connection

# But for test_fleet.py, which a head runs.
L10 = [
    f"suites/l10/{file.name}"
    for file in sorted(Path(__file__).parents[2].glob("suites/l10/test_*.py"))
    if file.stem != "test_fleet"
]


def _over_a_pipe(message):
    return decode(encode(message))


class _Clock:
    """Skips the time in which nothing happens."""

    skipped = 0

    def monotonic(self):
        return time.monotonic() + self.skipped

    def time(self):
        return time.time() + self.skipped


class _Process:
    pid, returncode, log = 0, None, ""

    def __init__(self, parent):
        self.messages, self._parent = deque(), parent


class _Sampler(_Process):
    def send(self, request):
        if request["topic"] == "follow":
            self._following = sampler.follow(request["gpu"], 0)
            self.sample()
        else:
            taken = {"event": "snapshot", "snapshot": queries.snapshot(request["gpu"])}
            self.messages.append(_over_a_pipe(taken))

    def sample(self):
        for message in self._following:
            self.messages.append(_over_a_pipe({**message, "at": self._parent.clock.monotonic()}))
            if message["event"] == "sample":
                return


class _Workload(_Process):
    def send(self, message):
        """First its orders, and then the word to go."""
        if "at" not in message:
            self._orders = message
            self.messages.append({"event": "ready"})
            return
        address = self._orders["workload"]
        assert address["file"], f"{address['module']} needs a process of its own"
        value = runpy.run_path(address["file"])[address["name"]](**self._orders["arguments"])
        self.messages.append({"event": "ended", "ending": asdict(Ending("returned", value=value))})
        self.returncode = 0


class _Supervisor(supervisor.Supervisor):
    """Only a command gets a process."""

    def __init__(self, driver):
        self.clock, self.probes, self.told = _Clock(), supervisor.HostProbes(), deque()
        self.after_each_tick = lambda: None
        self.on_event = None
        self._driver, self._children, self._samplers = driver, [], []

    def emit(self, message):
        self.on_event(_over_a_pipe(message))

    @contextlib.contextmanager
    def operation(self):
        try:
            yield
        finally:
            stop(self._children)

    def start(self, argv, env=None, cpus=(), speaks=True):
        return _Workload(self) if speaks else super().start(argv, env, cpus, speaks)

    def start_resident(self, argv):
        self._samplers.append(_Sampler(self))
        return self._samplers[-1]

    def probe(self, question, gpus, seconds):
        answer = {
            "discover": lambda _: queries.discover(),
            "start_cuda": lambda _: {"status": self._driver.cuInit(0)},
            "listen": sampler.try_listening,
            "snapshot": queries.snapshot,
        }[question.topic]
        return [_over_a_pipe(answer(gpu)) for gpu in gpus]

    def tick(self):
        attend(self._children, patience=0.01)
        self.after_each_tick()

    def idle_for_a_second(self):
        for _ in range(2):
            self.clock.skipped += 0.5
            for each in self._samplers:
                each.sample()
            self.after_each_tick()


class _Agent(Agent):
    def _take_locks(self, locks):
        """They would outlive the run."""

    def reply_to(self, request, on_event):
        self.supervisor.on_event = on_event
        self.supervisor.idle_for_a_second()
        try:
            return _over_a_pipe({"value": self.serve(_over_a_pipe(request))})
        except Fault as fault:
            return _over_a_pipe({"finding": asdict(fault.findings[0])})


class _Check:
    """What the runner asks of one of pytest's items."""

    def __init__(self, module, namespace, name, gate):
        self.name, self.gate, self.user_properties = name, gate, []
        self._namespace = {**vars(fixtures), **namespace}
        self.fixturenames = self._needs(name)
        key = f"-{gates.key_of(gate)}" if gate else ""
        self.nodeid = f"{module}::{name}[{HOST}{key}]"
        self.test = PlannedTest(self.nodeid, HOST, gate, name + key, "")

    def _function(self, name):
        return inspect.unwrap(self._namespace[name])

    def _needs(self, name):
        wanted = inspect.signature(self._function(name)).parameters
        own = [each for each in wanted if each != "request"]
        return [*own, *(deeper for each in own for deeper in self._needs(each))]

    def call(self, runner, made):
        """`made` has each fixture's value or exception so far. Only `gate` is made anew."""
        config = SimpleNamespace(stash={RUNNER: runner})
        request = SimpleNamespace(config=config, param=self.gate, fixturenames=self.fixturenames)
        made.pop(self._function("gate"), None)

        def called(function):
            return function(
                **{name: value(name) for name in inspect.signature(function).parameters}
            )

        def value(name):
            if name == "request":
                return request
            if (function := self._function(name)) not in made:
                with runner.events.setting_up(name):
                    try:
                        made[function] = called(function)
                    except Exception as error:
                        made[function] = error
            if isinstance(made[function], Exception):
                raise made[function]
            return made[function]

        called(self._function(self.name))


class Judged(Outcome):
    """It has no exit code and no folder."""

    summary = None

    def __init__(self, run, profile, files):
        write_summary(run, written := io.StringIO())
        self.summary, self.profile, self._files = json.loads(written.getvalue()), profile, files
        self._results = run.results(HOST)
        failures = (failure_text(each, Path()) for each in self._results if each.went_wrong)
        self.text = "\n".join([*failures, *(line[0] for line in closing_lines(run, Path()))])
        print(self.text)

    def attachments(self, name):
        result = self._results[list(self.outcomes).index(name)]
        return {each.name: self._files[each.path].decode() for each in result.attachments}


class Bench(Machine):
    def run(self, *modules, profile=None):
        """`profile` is a shipped one, in place of the site's or of the one that is detected."""
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
            warnings.simplefilter("ignore", pytest.PytestUnknownMarkWarning)
            self._plug_in(patch)
            name = profile or ("site.yaml" if (self.path / "site.yaml").exists() else None)
            named = name and Draft(name, self.path)
            frozen = fit_to_server(HOST, Launcher(), named).draft.freeze()
            return self._judge(list(self._collect(modules, frozen)), frozen, patch)

    def _plug_in(self, patch):
        driver, agents = ctypes.CDLL(f"{self.env['LD_LIBRARY_PATH']}/libnvidia-ml.so.1"), {}

        def reply_to(connection, request, on_event):
            if connection not in agents:
                agents[connection] = _Agent(_Supervisor(driver), {}, self.env["TMPDIR"])
            return agents[connection].reply_to(request, on_event)

        patch.chdir(self.path)
        for name in ("LAB_NVML", "LAB_ROOT", "PATH"):
            patch.setenv(name, self.env[name])
        patch.setattr(host, "ROOT", self.hardware.root)
        patch.setattr(pynvml, "nvmlLib", driver)
        patch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        patch.setattr(Connection, "_reply_to", reply_to)
        patch.setattr(RunningCheck, "module", "")

    def _collect(self, modules, profile):
        for module in sorted(modules, key=lambda module: load_of(module).order):
            if module.startswith("suites/"):
                namespace = vars(importlib.import_module(module[:-3].replace("/", ".")))
            else:
                namespace = runpy.run_path(str(self.path / module))
            for name in (name for name in namespace if name.startswith("test_")):
                marks = getattr(namespace[name], "pytestmark", ())
                patterns = [each for mark in marks if mark.name == "gate" for each in mark.args]
                names = [gate for each in patterns for gate in gates.matching(each, profile.gates)]
                for gate in names if patterns else [None]:
                    yield _Check(module, namespace, name, gate)

    def _judge(self, checks, profile, patch):
        tests, files, made = [check.test for check in checks], {}, {}
        had = {test.gate for test in tests}
        gaps = [
            Gap("waived", name, gate.waived) if gate.waived else Gap("left_out", name, "not chosen")
            for name, gate in profile.gates.items()
            if gate.level == "l10" and (gate.waived or name not in had)
        ]
        about = ("", "l10", "smoke", 1, profile.name, "", "gpu", time.time())
        run = Run(Plan(*about, tests, {HOST: []}, {HOST: gaps}), lambda _: [])

        def hear(message):
            if message["event"] == "attachment":
                data = base64.b64decode(message["data"])
                files[message["path"]] = files.get(message["path"], b"") + data
            elif message["event"] in ("result", "fault"):
                add = run.add_result if message["event"] == "result" else run.add_fault
                add(record_in(_over_a_pipe(message)))

        def run_phases(check, _):
            try:
                check.call(runner, made)
            except unittest.SkipTest as skip:
                runner._causes.add(pytest.skip.Exception(str(skip)), check, HOST, "")
            except (Fault, NotApplicable) as verdict:
                runner._causes.add(verdict, check, HOST, "")
            for finding in runner._causes.findings:
                runner.events.fault(finding)
            return [SimpleNamespace(sections=[])]

        orders = {"target": HOST, "level": "l10", "length": "smoke", "seed": 1}
        runner = Runner(Assignment.model_construct(tests=tests, profile=profile, **orders), hear)
        runner._planned = {check: check.test for check in checks}
        patch.setattr(pytest_private, "run_phases", run_phases)
        for check in checks:
            runner.pytest_runtest_protocol(check, None)
        for result in run.unclaimed_faults():
            run.add_result(result)
        return Judged(run, profile, files)
