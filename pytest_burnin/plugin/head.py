"""The head: the pytest that the user typed. It plans the run, starts workers, and reports."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_burnin.launch.launcher import Launcher
from pytest_burnin.launch.messages import decode, encode
from pytest_burnin.plugin import stages
from pytest_burnin.plugin.arguments import shared_arguments, worker_arguments
from pytest_burnin.plugin.assignment import Assignment
from pytest_burnin.plugin.dispatch import Relay, dispatch
from pytest_burnin.plugin.markers import declare_marker
from pytest_burnin.plugin.outputs import DEFAULT_PARENT, Outputs
from pytest_burnin.plugin.planning import Planner, split_by_gpu
from pytest_burnin.plugin.progress import Progress
from pytest_burnin.plugin.recorder import Recorder
from pytest_burnin.plugin.replay import Replay
from pytest_burnin.plugin.runner import Runner
from pytest_burnin.reports.terminal import closing_lines, describe_devices
from pytest_burnin.results import journal
from pytest_burnin.results.faults import Fault
from pytest_burnin.results.run import Run
from pytest_burnin.spec.errors import SpecError
from pytest_burnin.spec.profile import Profile


@contextlib.contextmanager
def _bad_input_is_a_usage_error() -> Iterator[None]:
    try:
        yield
    except (SpecError, Fault) as error:
        raise pytest.UsageError(str(error)) from None


class Head:
    _planner: Planner
    _outputs: Outputs

    def __init__(self, typed: list[str], conftest_options: list[str]) -> None:
        self._typed = typed
        self._conftest_options = conftest_options
        self._launcher = Launcher()
        self._side_by_side = 0
        self._stopped: str | None = None
        self._finished: tuple[Run, Path] | None = None

    @property
    def profile(self) -> Profile:
        return self._planner.profile

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        """Take -n before xdist does: it would run a module's shared load once in each worker."""
        option = config.option
        if option.setuponly or option.setupplan:
            raise pytest.UsageError("--setup-only and --setup-plan cannot be used in a burn-in")
        if hasattr(option, "numprocesses"):
            wanted = option.numprocesses or 0
            self._side_by_side = wanted if isinstance(wanted, int) else 1024  # "auto": every GPU
            option.numprocesses = 0
        self._outputs = Outputs(config)
        return (yield)

    def pytest_configure(self, config: pytest.Config) -> None:
        declare_marker(config)
        config.pluginmanager.import_plugin("pytest_burnin.plugin.fixtures")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config = session.config
        with _bad_input_is_a_usage_error():
            self._planner = Planner(config, self._launcher)
        config.pluginmanager.register(self._planner.collection())
        config.args = self._planner.selection.paths_to_collect()
        # --lf would skip collecting the files that passed, and with them their gates.
        if shortcut := config.pluginmanager.get_plugin("lfplugin-collwrapper"):
            config.pluginmanager.unregister(shortcut)

    def pytest_report_header(self) -> list[str]:
        planner = self._planner
        lines = [
            f"burn-in: {planner.level.upper()} on {planner.target} "
            f"({describe_devices(planner.devices)}), {planner.length} length, "
            f"profile {planner.draft.name}{' (detected)' * planner.detected}, seed {planner.seed}"
        ]
        if "CUDA_VISIBLE_DEVICES" in os.environ and planner.draft.device.kind == "gpu":
            lines.append("burn-in: CUDA_VISIBLE_DEVICES is ignored; --burnin-gpus picks GPUs")
        return lines

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        if collection_path.name == DEFAULT_PARENT:
            return True
        return os.path.exists(collection_path / journal.FILE_NAME) or None

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._planner.collected.append(item)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped and isinstance(report.longrepr, tuple):
            self._planner.skipped_files[report.nodeid] = report.longrepr[2]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> None:
        planner = self._planner
        if session.testsfailed:
            raise pytest.UsageError("a check file could not be collected; nothing was run")
        with _bad_input_is_a_usage_error():
            planner.freeze()
        planner.selection.require_every_wish_met(items)
        if unwanted := [item for item in items if not planner.wants(item)]:
            session.config.hook.pytest_deselected(items=unwanted)
            items[:] = filter(planner.wants, items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """After every plugin that reorders tests, such as --ff."""
        session.items.sort(key=stages.place)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        config, planner = session.config, self._planner
        if config.option.collectonly or not session.items:
            return True
        folder = self._outputs.create(planner.level)
        shared = shared_arguments(config, self._typed, self._conftest_options)
        repro = planner.repro(config, folder, shared)
        plan = planner.plan(session.items, repro)
        whole = planner.assignment(config, session.items, plan, worker_arguments(config, shared))

        progress = Progress(config)
        shown_folder = _shortest(folder, config.invocation_params.dir)
        replay = Replay(session, shown_folder, progress)
        config.pluginmanager.register(replay)
        in_process = config.option.usepdb or config.option.trace
        with self._catching_signals(interrupt=in_process):
            recorder = Recorder(folder, plan, repro, replay.show)
            try:
                if in_process:
                    Runner(whole, lambda m: recorder.on_message(decode(encode(m)) or {})).run(
                        session
                    )
                else:
                    self._dispatch(session, whole, recorder, progress)
            except BaseException as error:
                self._stopped = self._stopped or f"the head stopped on {error!r}"
                raise
            finally:
                self._finish(session, recorder, folder, shown_folder)
        if self._stopped:
            raise session.Interrupted(self._stopped)
        return True

    def _dispatch(
        self, session: pytest.Session, whole: Assignment, recorder: Recorder, progress: Progress
    ) -> None:
        def should_stop() -> object:
            return self._stopped or session.shouldfail or session.shouldstop

        phases = split_by_gpu(whole, session.items) if self._side_by_side else [[whole]]
        relay = Relay()
        for phase in phases:
            at_once = max(1, self._side_by_side)
            dispatch(phase, at_once, self._launcher, recorder, relay, progress, should_stop)

    def _finish(
        self, session: pytest.Session, recorder: Recorder, folder: Path, shown_folder: Path
    ) -> None:
        try:
            if not self._stopped and (why := session.shouldfail or session.shouldstop):
                recorder.leave_out_the_rest(str(why))
            recorder.end(self._stopped)
        finally:  # the terminal may be gone, but the reports are still owed
            self._finished = (self._outputs.write(folder), shown_folder)

    @contextlib.contextmanager
    def _catching_signals(self, interrupt: bool) -> Iterator[None]:
        """Stop the loads and still write the reports. A signal that is ignored stays ignored."""

        def on_signal(number: int, _frame: object) -> None:
            first = not self._stopped
            self._stopped = self._stopped or f"interrupted by {signal.Signals(number).name}"
            if interrupt and first:
                raise KeyboardInterrupt

        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        heard = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
        before = {number: signal.signal(number, on_signal) for number in heard}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None]:
        yield
        if self._finished:
            run, folder = self._finished
            plan = run.plan
            terminalreporter.write_sep(
                "=",
                f"burn-in {plan.level.upper()}: {plan.length} length, "
                f"profile {plan.profile} ({plan.profile_hash[:12]})",
            )
            for line in closing_lines(run, folder):
                terminalreporter.write_line(
                    line.text, **({line.colour: True} if line.colour else {})
                )


def _shortest(folder: Path, here: Path) -> Path:
    return folder.relative_to(here) if folder.is_relative_to(here) else folder
