"""A fleet's planned tests share their long strings, and still read as they were written."""

import copy
import json
import tracemalloc
from dataclasses import replace

import pytest
from pydantic import TypeAdapter

from pytest_burnin.results.journal_file import JournalFile
from pytest_burnin.results.plain import fields_of
from pytest_burnin.results.records import PlannedTest


def written(host, options=""):
    return {
        "id": f"suites/l10/test_memory.py::test_memory[{host}-errors]",
        "target": host,
        "gate": "memory.errors",
        "folder": f"evidence/{host}/test_memory",
        "repro": f"pytest 'test_memory[{host}-errors]' {options} --burnin-hosts={host}",
        "description": "",
    }


@pytest.mark.parametrize("host", ["gpu001", "e", "test", "memory", ""])
def test_a_planned_test_keeps_its_fields_whatever_the_host_is_called(host):
    adapter, test = TypeAdapter(PlannedTest), PlannedTest(**written(host))
    assert fields_of(test) == json.loads(adapter.dump_json(test)) == written(host)
    assert adapter.validate_python(written(host)) == copy.deepcopy(test) == test
    assert fields_of(replace(test, target="other")) == written(host) | {"target": "other"}


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_servers_share_a_checks_repro_command():
    hosts, options = [f"gpu{n:04}" for n in range(1000)], "--option " * 1000
    peak = peak_of(lambda: [PlannedTest(**written(host, options)) for host in hosts])
    assert peak < len(hosts) * len(options) / 10


def test_a_long_plan_is_not_kept_in_memory_until_the_first_sync(tmp_path):
    file, line = JournalFile(tmp_path, "xb"), b"x" * 2**20 + b"\n"

    def append():
        for _ in range(40):
            file.append(line)

    assert peak_of(append) < 20 * len(line)
    assert file.lines_at([0, 39 * len(line)]) == [line, line]
    file.close()
