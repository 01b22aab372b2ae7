"""One rule says whose an assertion is: in a check, in its work on each server, or in a load."""

from types import SimpleNamespace

import pytest

from pytest_burnin.diagnosis.crashes.assertions import RunningCheck
from pytest_burnin.diagnosis.crashes.crash_cause import explain
from pytest_burnin.plugin.worker.classify_exception import Causes
from pytest_burnin.targets.group.node import side_by_side
from pytest_burnin.workloads.__main__ import _describe


class Server:
    name, backlog = "n1", SimpleNamespace(fault=lambda _: None)


def in_a_check(work):
    causes = Causes()
    with pytest.raises(BaseException, match=r"bad disk|DID NOT RAISE") as raised:
        work(Server())
    causes.add(raised.value, SimpleNamespace(name="test_it"), "n1", "")
    return causes.findings[0]


def on_each_server(work):
    try:
        (fault,) = side_by_side([Server()], work, lambda _, fault: fault, lambda *_: None).values()
    except BaseException as error:
        return in_a_check(lambda _, error=error: reraise(error))
    assert [str(part) for part in fault.findings[0].parts] == ["n1"]
    return fault.findings[0]


def reraise(error):
    raise error


def in_a_workload(work):
    with pytest.raises(BaseException, match=r"bad disk|DID NOT RAISE") as raised:
        work(Server())
    return explain(_describe(raised.value, RunningCheck.module), shipped=False)


@pytest.mark.parametrize("where", [in_a_check, on_each_server, in_a_workload])
@pytest.mark.parametrize(
    ("module", "statement", "severity"),
    [
        ("test_site", "assert False, 'bad disk'", "fail"),
        ("test_site", "pytest.fail('bad disk')", "fail"),
        ("test_site", "with pytest.raises(OSError): pass", "fail"),
        ("checks.conftest", "assert False, 'bad disk'", "fail"),
        ("test_site", "raise ValueError('bad disk')", "error"),
        ("paramiko.client", "assert False, 'bad disk'", "error"),
        ("pytest_timeout", "pytest.fail('bad disk')", "error"),
        ("pytest_burnin.targets.gpus", "assert False, 'bad disk'", "error"),
    ],
)
def test_only_the_checks_own_assertion_fails_hardware(
    monkeypatch, where, module, statement, severity
):
    monkeypatch.setattr(RunningCheck, "module", "test_site")
    names = {"__name__": module, "pytest": pytest}
    exec(f"def work(server):\n    {statement}", names)
    assert where(names["work"]).severity == severity
