"""Every use of pytest's private names. A burn-in refuses to start if one of them is gone.

Importing this module touches none of them.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import _pytest
import pytest

if TYPE_CHECKING:
    import _pytest.runner

ANY_SERVER = "{server}"  # in the id of a check that a fleet's tests are copies of

_ID = "_nodeid" if pytest.version_tuple < (9, 2) else "_id.parse"
# By the object that must have them.
NAMES = {
    "_pytest": ("runner.runtestprotocol",),
    "Session": ("_setupstate.teardown_exact",),
    "Function": ("_fixtureinfo.name2fixturedefs", "_report_sections", _ID),
    "TerminalReporter": ("stats", "_show_progress_info"),
}


def require_names(session: pytest.Session) -> None:
    """If one were renamed, the checks of levels and gates could be skipped with no sign."""
    sample = pytest.Function.from_parent(session, name="sample", callobj=lambda: None)
    terminal = session.config.pluginmanager.get_plugin("terminalreporter")  # None if turned off
    owners = {"_pytest": _pytest, "Session": session, "Function": sample}
    for owner, found in (owners | ({"TerminalReporter": terminal} if terminal else {})).items():
        for name in NAMES[owner]:
            try:
                attrgetter(name)(found)
            except AttributeError:
                raise _gone(f"{owner}.{name}") from None
    if "callspec" not in inspect.signature(pytest.Function.__init__).parameters:
        raise _gone("Function.callspec")


def _gone(name: str) -> pytest.UsageError:
    return pytest.UsageError(
        f"pytest {pytest.__version__} lacks {name}, which pytest-burnin needs, so nothing was "
        "run; install an older pytest, or a newer pytest-burnin"
    )


def _unregister(config: pytest.Config, name: str) -> None:
    if not config.pluginmanager.unregister(name=name):
        raise _gone(f"the plugin {name}")


def collect_files_that_passed(config: pytest.Config) -> None:
    """--lf would not collect those files, so their gates would be missing."""
    if config.pluginmanager.has_plugin("cacheprovider") and config.option.lf:
        _unregister(config, "lfplugin-collwrapper")


def stop_caching_test_ids(config: pytest.Config) -> None:
    """pytest keeps every id for --nf, in memory and on disk. A fleet may have a million."""
    if config.pluginmanager.has_plugin("cacheprovider") and not config.option.newfirst:
        _unregister(config, "nfplugin")


def take_junit_path(config: pytest.Config) -> str | None:
    """The value of --junitxml. pytest then writes no file of its own there."""
    if not config.pluginmanager.has_plugin("junitxml"):
        return None
    if not hasattr(config.option, "xmlpath"):
        raise _gone("the option xmlpath")
    path: str | None = config.option.xmlpath
    config.option.xmlpath = None
    return path


def parameters(item: pytest.Item) -> Mapping[str, Any]:
    check = check_of(item)
    # pytest gives a callspec only to a function that is parametrized.
    return check.callspec.params if hasattr(check, "callspec") else {}


def parameter(item: pytest.Item, name: str) -> Any:
    """The test's `gate` name or `gpu` number, if it has one."""
    return parameters(item).get(name)


def fixture_definitions(item: pytest.Item) -> Mapping[str, Sequence[pytest.FixtureDef[Any]]]:
    """Of each fixture that the test takes, with the one that overrides the others last."""
    check = check_of(item)
    if isinstance(check, pytest.Function | pytest.DoctestItem):
        return check._fixtureinfo.name2fixturedefs
    return {}


def run_phases(item: pytest.Item, nextitem: pytest.Item | None) -> list[pytest.TestReport]:
    """Set-up, call and teardown, with nothing logged."""
    # The last teardown was for a test that the census may since have ruled out.
    item.session._setupstate.teardown_exact(item)
    reports = _pytest.runner.runtestprotocol(item, log=False, nextitem=nextitem)
    item._report_sections = []  # on the head, one item serves every server
    return reports


def reports_by_category(terminal: pytest.TerminalReporter) -> dict[str, list[Any]]:
    """The terminal prints its summary from these, so a change to them shows."""
    return terminal.stats


def hide_percentages(terminal: pytest.TerminalReporter) -> None:
    terminal._show_progress_info = False


class ServersTest(pytest.Item):
    """On the head, one server's copy of a check.

    A fleet may have a million, so a copy skips `Item.__init__` and owns nothing: its name and id
    are worked out when they are read, and the rest is the check's.
    """

    __slots__ = ("check", "target")
    __hash__ = object.__hash__

    def __init__(self, *, parent: pytest.Collector, check: pytest.Item, target: str) -> None:
        self.parent, self.check, self.target = parent, check, target
        self.config, self.session, self.path = check.config, check.session, check.path

    @property
    def nodeid(self) -> str:
        return self.check.nodeid.replace(ANY_SERVER, self.target, 1)

    def __getattr__(self, name: str) -> Any:
        if name == "check":
            raise AttributeError(name)
        if name == "name":
            return self.check.name.replace(ANY_SERVER, self.target, 1)
        if name == "_nodeid":
            return self.nodeid
        checks_own = getattr(self.check, name)
        return checks_own.parse(self.nodeid) if name == "_id" else checks_own

    def reportinfo(self) -> tuple[os.PathLike[str] | str, int | None, str]:
        return self.path, self.check.location[1], self.name

    def runtest(self) -> None:
        raise NotImplementedError("a worker runs it")


def check_of(item: pytest.Item) -> pytest.Item:
    return item.check if isinstance(item, ServersTest) else item
