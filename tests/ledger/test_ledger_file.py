"""The ledger's file: under kills, across formats, and where it must refuse."""

import contextlib
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import on_paper
import psutil
import pytest
from campaigns import Driven
from machine import LAB, wait_until

from pytest_burnin.ledger import file
from pytest_burnin.ledger import file as storage
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.ledger.parts import last_seen
from pytest_burnin.ledger.report import load
from pytest_burnin.spec.errors import SpecError

TABLES = ("events", "reports", "marks", "sightings")


def write_a_campaign(path):
    profile = on_paper.profile_with({"health": {"level": "l10", "min": 1}})
    with contextlib.closing(on_paper.begin(path, profile, {"n1": {}, "n2": {}})) as ledger:
        on_paper.take_l10(ledger, ["n1", "n2"], ["n2"], makeup=lambda its: {"GPU 0 serial": its})
    return path


@pytest.fixture
def path(tmp_path):
    return write_a_campaign(tmp_path / "ledger.db")


def sql(path, *statements):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        return [db.execute(statement).fetchall() for statement in statements][-1]


def stages(path):
    with contextlib.closing(Ledger(path)) as ledger:
        return {host: server.stage for host, server in ledger.campaign.servers.items()}


@pytest.fixture
def writers():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, LAB / "ledger_writers.py"]
    with subprocess.Popen(command, start_new_session=True, **pipes) as parent:

        def ask(*words):
            print(*words, sep="\t", file=parent.stdin, flush=True)
            return int(parent.stdout.readline())

        yield ask
        os.killpg(parent.pid, signal.SIGKILL)


def test_a_hundred_kills_lose_nothing_that_was_acknowledged(tmp_path, writers):
    rng, torn, kept = random.Random(0), 0, 0
    for folder in (tmp_path / str(number) for number in range(5)):
        folder.mkdir()
        path, told = folder / "ledger.db", folder / "acknowledged"
        told.touch()
        for turn in range(5):
            size = told.stat().st_size
            alive = [writers("start", path, f"w{turn}{number}") for number in range(4)]
            if turn:  # the first four die while they race to create it
                wait_until(lambda told=told, size=size: told.stat().st_size > size)
            for pid in rng.sample(alive, len(alive)):
                time.sleep(rng.uniform(0, 0.06 if turn else 0.01))
                assert writers("kill", pid) == -signal.SIGKILL
            torn += path.with_name("ledger.db-journal").exists()
            with contextlib.closing(Ledger(path, create=True)) as ledger:
                require_whole_transactions(ledger, told.read_text().split())
        kept += len(told.read_text().split())
    assert torn and kept >= 20, "the kills must fall among and within transactions"


def require_whole_transactions(ledger, acknowledged):
    campaign, count = ledger.campaign, len(ledger.campaign.servers)
    assert ledger.file.ask("PRAGMA integrity_check") == [("ok",)]
    assert set(acknowledged) <= campaign.servers.keys()
    assert len(campaign.in_stage("repair")) == len(campaign.runs) == count
    assert not campaign.open_runs
    rows = [ledger.file.ask(f"SELECT count(*) FROM {table}")[0][0] for table in TABLES]
    assert rows == [5 * count + bool(count), count, count, count]
    for host, server in campaign.servers.items():
        assert [load(ledger, report).target for report in server.reports] == [host]
        assert last_seen(ledger, host).makeup == {"GPU 0 serial": host}


def test_a_transaction_that_fails_leaves_no_trace_in_the_file_or_in_memory(path):
    ledger = Ledger(path)
    with pytest.raises(KeyboardInterrupt), ledger.writing():
        ledger.add("retired", hosts=["n1"], **on_paper.WHO)
        raise KeyboardInterrupt
    assert ledger.campaign.servers["n1"].stage == stages(path)["n1"] == "l11"


def test_an_unreadable_event_is_never_skipped_by_one_who_tries_again(path):
    reader = Ledger(path)
    with_an_unknown_event(path)
    for _ in range(2):
        with pytest.raises(SpecError, match="cannot be understood"):
            reader.refresh()


def test_an_event_that_could_not_be_read_back_is_never_written(path):
    ledger = Ledger(path)
    with pytest.raises(SpecError, match="cannot be understood"):
        ledger.add("retired", hosts=["n1", "a stranger"], **on_paper.WHO)
    assert ledger.campaign.servers["n1"].stage == stages(path)["n1"] == "l11"


def test_a_writer_gives_up_on_a_ledger_that_stays_locked(path):
    one, other = Ledger(path), Ledger(path)
    with one.writing(), pytest.raises(SpecError, match="keeps it locked"), other.writing(0.01):
        pass
    other.add("retired", hosts=["n1"], **on_paper.WHO)
    assert one.refresh().servers["n1"].stage == "retired"


HOLDS_IT = """
import os, signal, sys
from pytest_burnin.ledger.book import Ledger

ledger = Ledger(sys.argv[1], create=True)
ledger.lock("planning").take()
ledger.file.ask("BEGIN EXCLUSIVE" if sys.argv[2] == "file" else "SELECT 1")
os.kill(os.getpid(), signal.SIGSTOP)
"""


@pytest.mark.parametrize(("command", "held"), [("status", "file"), ("run", "planning")])
def test_a_command_that_must_wait_says_for_whom(machine, command, held):
    burnin = Driven(machine)
    burnin.simulate({"n1": {"rack": "r1"}}, profile={})
    if command == "status":
        write_a_campaign(burnin.path)
    holder = machine.spawn([sys.executable, "-c", HOLDS_IT, burnin.path, held])
    wait_until(lambda: psutil.Process(holder.pid).status() == psutil.STATUS_STOPPED)
    waiter = burnin.start(
        command, *["c.yaml", "--length=smoke", "--up-to=l10"] * (command == "run")
    )
    deadline = threading.Timer(120, holder.kill)  # or silence would hang the test
    deadline.start()
    said = next((line for line in waiter.stdout if "Waiting for" in line), "")
    deadline.cancel()
    holder.kill()
    assert f"process {holder.pid} of " in said and "stopped, as by Ctrl-Z" in said
    assert machine.finish(waiter).code == 0


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("statement", ["DELETE FROM {}", "UPDATE {} SET id = id + 100"])
def test_rows_are_only_added(path, table, statement):
    with pytest.raises(sqlite3.IntegrityError, match="only added to"):
        sql(path, statement.format(table))


def with_later_formats(monkeypatch, *steps):
    monkeypatch.setattr(file, "MIGRATIONS", [*file.MIGRATIONS, *steps])


def test_an_older_ledger_takes_each_later_step_once(path, monkeypatch):
    before = stages(path)
    with_later_formats(monkeypatch, ["CREATE TABLE later (x)"], ["INSERT INTO later VALUES (1)"])
    assert stages(path) == stages(path) == before
    assert sql(path, "SELECT * FROM later") == [(1,)]
    assert sql(path, "PRAGMA user_version") == [(len(file.MIGRATIONS),)]


def test_a_step_that_fails_leaves_the_ledger_as_it_was(path, monkeypatch):
    before = path.read_bytes()
    with_later_formats(monkeypatch, ["CREATE TABLE later (x)"], ["INSERT INTO nowhere VALUES (1)"])
    with pytest.raises(SpecError, match="no such table"):
        Ledger(path)
    assert path.read_bytes() == before


def of_a_newer_format(path):
    sql(path, f"PRAGMA user_version = {len(file.MIGRATIONS) + 1}")


def of_another_program(path):
    path.unlink()
    sql(path, "CREATE TABLE events (what)")


def with_an_unknown_event(path):
    sql(path, "INSERT INTO events VALUES (NULL, 0, 'promoted', '{}')")


@pytest.mark.parametrize("create", [False, True])
@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (of_a_newer_format, "upgrade pytest-burnin"),
        (of_another_program, "another program's database"),
        (with_an_unknown_event, r"\(promoted\) cannot be understood"),
        (lambda path: path.write_text("servers:\n" * 50), "it is not a ledger"),
        (lambda path: os.truncate(path, path.stat().st_size // 2), "it is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:4096] + b"U" * 2**16), "it is damaged"),
    ],
)
def test_what_is_no_ledger_of_ours_is_refused_and_left_alone(path, spoil, said, create):
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(SpecError, match=said) as refusal:
        Ledger(path, create)
    assert str(refusal.value).startswith(str(path))
    assert path.read_bytes() == before


def test_only_a_new_campaign_writes_to_an_empty_or_missing_file(tmp_path):
    path = tmp_path / "ledger.db"
    with pytest.raises(SpecError, match="no such ledger"):
        Ledger(path)
    assert not path.exists()
    path.touch()
    with pytest.raises(SpecError, match="no campaign yet"):
        Ledger(path)
    assert not path.read_bytes()
    with pytest.raises(SpecError, match="it must be a file"):
        Ledger(tmp_path, create=True)


def test_damaged_results_are_refused_when_they_are_read(path):
    sql(path, "DROP TRIGGER no_update_of_reports", "UPDATE reports SET body = substr(body, 1, 40)")
    sql(path, "DROP TRIGGER no_update_of_marks", "UPDATE marks SET body = substr(body, 1, 10)")
    with pytest.raises(SpecError, match="damaged"):
        load(Ledger(path), 1)
    with pytest.raises(SpecError, match="damaged"):
        last_seen(Ledger(path), "n1")


AS_AN_ORDINARY_USER = """
import os, sys
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.spec.errors import SpecError

if os.getuid() == 0:  # who may write anywhere
    os.setuid(65534)
print(Ledger(sys.argv[1]).campaign.servers["n2"].stage)
for attempt in (
    lambda: Ledger(sys.argv[1]).add("retried", hosts=[]),
    lambda: Ledger(sys.argv[1] + ".new", create=True),
    lambda: Ledger(sys.argv[1]).lock("driver").take(),
):
    try:
        attempt()
    except SpecError as error:
        print(error)
"""


def test_a_ledger_in_a_read_only_folder_can_be_read_and_no_more():
    folder = Path(tempfile.mkdtemp(dir="/tmp"))  # pytest's own is closed to other users
    try:
        path = write_a_campaign(folder / "ledger.db")
        path.chmod(0o666)
        folder.chmod(0o555)
        printed = subprocess.check_output([sys.executable, "-c", AS_AN_ORDINARY_USER, path])
    finally:
        folder.chmod(0o700)
        shutil.rmtree(folder)
    stage, adding, creating, locking = printed.decode().splitlines()
    assert stage == "repair"
    assert adding.endswith("in a folder that this account may write to")
    assert creating.endswith("in a folder that this account may write to")
    assert "cannot be written" in locking


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Adds a line to a stand-in for the kernel's table of mounts."""
    table = tmp_path / "mounts"
    table.write_text("/dev/sda1 / ext4 rw 0 0\n")
    monkeypatch.setattr(storage, "MOUNTS", table)

    def add(folder, kind, options):
        folder.mkdir(exist_ok=True)
        point = str(folder).replace(" ", r"\040")
        table.write_text(f"{table.read_text()}filer:/home {point} {kind} {options} 0 0\n")
        return folder

    return add


@pytest.mark.parametrize(
    ("kind", "options", "said"),
    [
        ("nfs", "rw,hard,nolock", "'nolock', so its locks do not reach other machines"),
        ("nfs4", "rw,hard,local_lock=all", "'local_lock=all'"),
        ("nfs4", "rw,hard,local_lock=flock", "'local_lock=flock'"),
        ("nfs4", "rw,hard,local_lock=posix", "'local_lock=posix'"),
        ("nfs4", "rw,soft,local_lock=none", "'soft', so a write may be lost"),
        ("cifs", "rw,nobrl", "'nobrl'"),
        ("lustre", "rw,localflock", "'localflock'"),
        ("fuse.sshfs", "rw", "is on fuse.sshfs"),
    ],
)
def test_a_mount_that_cannot_be_shared_safely_is_refused(tmp_path, mount, kind, options, said):
    home = mount(tmp_path / "my home", kind, options)
    (tmp_path / "link").symlink_to(home)
    for folder in (home, tmp_path / "link"):
        with pytest.raises(SpecError, match=f"{said}.*; keep the ledger on a local disk"):
            Ledger(folder / "ledger.db", create=True)
    assert not list(home.iterdir())


def test_the_mount_that_counts_is_the_deepest_and_the_last(tmp_path, mount):
    home = mount(tmp_path / "home", "nfs", "rw,soft")
    local = mount(home / "local", "xfs", "rw")
    hard = mount(mount(tmp_path / "hard", "nfs", "rw,nolock"), "nfs4", "rw,hard,local_lock=none")
    (neighbour := tmp_path / "home2").mkdir()
    for folder in (local, hard, neighbour):
        path = write_a_campaign(folder / "ledger.db")
        assert stages(path) == {"n1": "l11", "n2": "repair"}
        assert sql(path, "PRAGMA journal_mode") == [("delete",)]  # WAL does not work over NFS
