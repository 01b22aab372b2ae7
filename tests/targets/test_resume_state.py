"""State for a resume is packed in one way, and format 1's three ways still open."""

import base64
import json
import zlib
from types import SimpleNamespace

import pytest

from pytest_burnin.checks.network.link_checks import LinkBaseline
from pytest_burnin.targets.checkpoint import Notes
from pytest_burnin.targets.monitor import History


def deflated(value):
    return base64.b64encode(zlib.compress(json.dumps(value).encode())).decode()


def worker(journal):
    notes = Notes("r1", dict(journal), journal.__setitem__)
    return SimpleNamespace(notes=notes, save=notes.save, is_a_lone_server=False)


@pytest.mark.parametrize("value", [{"earned": {"n1": 2.5}}, ["a"], "eJ", 1e-9, True, None])
def test_a_note_of_format_1_opens_and_is_carried_on(value):
    journal = {"r1 notes: it": json.dumps(value), "r2 notes: other": "1"}
    first = worker(journal)
    assert first.notes == {"it": value}
    first.save()
    assert worker(journal).notes == {"it": value}


def test_a_link_baseline_of_format_1_opens_and_a_later_save_does_not_undo_its_change():
    journal = {"r1 notes: links": json.dumps(deflated({"rails": ["mlx5_0"]}))}
    group = worker(journal)
    record = LinkBaseline(group)
    record.rails.append("mlx5_1")
    record.save()
    group.save()
    assert LinkBaseline(group).rails == LinkBaseline(worker(journal)).rails == ["mlx5_0", "mlx5_1"]


def test_a_history_of_format_1_opens():
    history = History.unpack(deflated({"uuids": ["GPU-1"]}))
    assert History.unpack(history.pack()).uuids == ["GPU-1"]
    assert History.unpack("") == History()


def test_what_has_not_changed_is_not_journalled_again():
    written = []
    notes = Notes("r1", {}, lambda key, _: written.append(key))
    soak = notes.setdefault("soak", {})
    notes.save()
    notes.save()
    soak["hours"] = 1
    notes.save()
    assert written == ["r1 notes: soak"] * 2
