"""No failure is lost with a full disk, a journal that is cut, or a ledger that is restored."""

import asyncio
import json
import os
import shlex
import shutil
import subprocess

import on_paper
import pytest
from campaigns import Driven
from disks import Disks
from machine import BURNIN
from on_paper import WHO
from paper_head import FLIP, PROFILE, PaperHead, take

from pytest_burnin.campaign import amending, decisions
from pytest_burnin.campaign.handover_blockers import is_deliverable, obstacles
from pytest_burnin.campaign.runner.inventory_reload import LiveInventory
from pytest_burnin.campaign.runner.loop import Runner
from pytest_burnin.dashboard.app import Reader
from pytest_burnin.ledger import opening
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.ledger.recovery import recover
from pytest_burnin.results.journal import read_journal
from pytest_burnin.spec.errors import SpecError
from pytest_burnin.spec.layer import LEVELS

HOSTS = ["n1", "n2"]


@pytest.fixture
def disks(tmp_path):
    yield (disks := Disks(tmp_path))
    disks.close()


@pytest.fixture
def path(tmp_path):
    servers = {host: {"rack": "r1"} for host in HOSTS}
    on_paper.begin(tmp_path / "ledger.db", PROFILE, servers).close()
    return tmp_path / "ledger.db"


def recovered(path):
    recover(ledger := Ledger(path))
    return ledger.campaign


def failed(campaign):
    return {ticket.host: ticket.signatures for ticket in campaign.open_tickets}


def make_ready(path):
    for level in LEVELS:
        take(path, level, HOSTS)
    assert not obstacles(Ledger(path).campaign)


def flip_on_a_bad_disk(path, disks, trouble="full", level="l10", **kind):
    head = PaperHead(path, level, HOSTS, **kind)
    head.take("test_census.py")
    disks.trouble = trouble
    head.see("n2")
    return head


@pytest.mark.parametrize("trouble", ["full", "loses"])
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_failure_that_the_disk_refused_is_found_on_another(path, disks, trouble, is_killed):
    head = flip_on_a_bad_disk(path, disks, trouble)
    head.die() if is_killed else head.end(can_write_the_ledger=False)
    assert read_journal(head.folder).verdict("n2") == "fail"
    disks.trouble = None
    assert failed(recovered(path)) == {"n2": [FLIP]}
    with disks.other_out_of_reach():
        assert not read_journal(head.folder).loss
        assert read_journal(head.folder).verdict("n2") == "fail"


@pytest.mark.parametrize("trouble", ["full", "loses"])
def test_a_disk_that_recovers_gets_all_that_it_refused(path, disks, trouble):
    disks.other_is_full = trouble == "loses"
    head = flip_on_a_bad_disk(path, disks, trouble)
    with pytest.raises(OSError):
        head.journal.flush()
    disks.trouble = None
    head.end(can_write_the_ledger=False)
    assert (os.listdir(head.folder), os.listdir(disks.other)) == (["journal.jsonl"], [])
    assert [server.stage for server in recovered(path).servers.values()] == ["l11", "repair"]


@pytest.mark.parametrize("level", LEVELS)
def test_lost_findings_hold_even_ready_servers_until_the_whole_level_is_passed(path, disks, level):
    make_ready(path)
    disks.other_is_full = True
    head = flip_on_a_bad_disk(path, disks, level=level, purpose="again")
    head.die()
    disks.trouble = None
    assert not recovered(path).runs[head.number].can_resume
    with pytest.raises(SpecError, match=r"cut short.*start a new run"):
        PaperHead(path, level, HOSTS, resumes=head.number)
    take(path, "l10", HOSTS, purpose="again", is_a_census=True)
    assert not any(map(is_deliverable, recovered(path).servers.values()))
    take(path, level, HOSTS)
    assert all(map(is_deliverable, recovered(path).servers.values()))


@pytest.mark.parametrize("is_put_back_by_hand", [False, True])
def test_findings_that_turn_up_later_still_open_their_tickets(path, disks, is_put_back_by_hand):
    head = flip_on_a_bad_disk(path, disks)
    head.end(can_write_the_ledger=False)
    disks.trouble = None
    with disks.other_out_of_reach():
        assert not failed(recovered(path))
        take(path, "l10", HOSTS)
    if is_put_back_by_hand:
        shutil.move(next(disks.other.glob("*/journal.jsonl")), head.folder / "journal.jsonl")
    assert failed(recovered(path)) == {"n2": [FLIP]}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda lines: lines[:3],
        lambda lines: [*lines[:3], lines[3][:20]],
        lambda lines: [*lines[:3], b"\0\0\n", *lines[4:]],
    ],
)
def test_a_journal_that_is_cut_or_damaged_later_is_neither_resumed_nor_a_pass(path, spoil):
    head = PaperHead(path, "l10", HOSTS)
    head.see("n2")
    head.end("interrupted")
    journal = head.folder / "journal.jsonl"
    journal.write_bytes(b"".join(spoil(journal.read_bytes().splitlines(keepends=True))))
    causes = read_journal(head.folder).causes("n1")
    assert "journal.damaged" in {cause.finding.signature for cause in causes}
    with pytest.raises(SpecError, match="start a new run"):
        PaperHead(path, "l10", ["n1"], resumes=head.number)


def as_the_first_version_wrote(folder):
    header, rest = (journal := folder / "journal.jsonl").read_text().split("\n", 1)
    fields = {key: value for key, value in json.loads(header).items() if key != "revision"}
    journal.write_text(f"{json.dumps(fields)}\n{rest}")
    (folder / "journal.open").unlink(missing_ok=True)
    shutil.rmtree(folder.parent / ".claims", ignore_errors=True)


@pytest.mark.parametrize("is_old", [False, True])
def test_a_head_that_was_only_killed_is_still_resumed(path, is_old):
    head = PaperHead(path, "l10", HOSTS)
    head.take("test_census.py")
    head.die()
    if is_old:
        as_the_first_version_wrote(head.folder)
    assert recovered(path).runs[1].can_resume
    take(path, "l10", HOSTS, resumes=1)
    assert len(recovered(path).in_stage("l11")) == 2


def copy_over(copy, path):
    shutil.copyfile(copy, path)


def move_in(copy, path):
    os.replace(shutil.copyfile(copy, f"{path}.new"), path)


def with_limit(least):
    gates = {name: gate.model_copy(update={"min": least}) for name, gate in PROFILE.gates.items()}
    return PROFILE.model_copy(update={"gates": gates})


def a_copy_of(path):
    return shutil.copyfile(path, path.with_name("copy"))


@pytest.mark.parametrize("is_old", [False, True])
def test_a_restored_ledger_takes_up_the_later_runs(path, is_old):
    make_ready(path)
    copy = a_copy_of(path)
    later = [
        take(path, level, HOSTS, ["n2"] * (level == "l11"), purpose="again") for level in LEVELS[:2]
    ]
    for head in later if is_old else ():
        as_the_first_version_wrote(head.folder)
    copy_over(copy, path)
    assert "lacks 2 of the later runs" in obstacles(Ledger(path).campaign)[0]
    with pytest.raises(SpecError, match="older copy"):
        decisions.retire(Ledger(path), ["n1"], **WHO)
    campaign = recovered(path)
    assert (failed(campaign), campaign.servers["n1"].stage) == ({"n2": [FLIP]}, "ready")
    assert [path.parent / campaign.runs[n].folder for n in (4, 5)] == [h.folder for h in later]
    assert take(path, "l10", ["n1"], purpose="again").number == 6


def test_a_restored_ledger_takes_up_a_resumed_run_a_later_pallet_and_a_live_run(path):
    PaperHead(path, "l10", HOSTS).end("interrupted")
    copy = a_copy_of(path)
    take(path, "l10", HOSTS, ["n2"], resumes=1)
    opening.deliver(Ledger(path), {"n3": {"rack": "r2"}}, "")
    live = PaperHead(path, "l10", ["n3"])
    move_in(copy, path)
    live.see("n3")
    live.end()
    campaign = Ledger(path).campaign
    assert (set(failed(campaign)), list(campaign.runs)) == ({"n2", "n3"}, [1, 2])
    assert (campaign.servers["n1"].stage, campaign.servers["n3"].rack) == ("l11", "r2")


def test_a_run_whose_folder_is_gone_keeps_its_number_and_holds_its_servers(path):
    make_ready(path)
    copy = a_copy_of(path)
    shutil.rmtree(take(path, "l11", HOSTS, ["n2"], purpose="again").folder)
    copy_over(copy, path)
    campaign = recovered(path)
    assert campaign.next_run == 5 and all(s.owes("l11") for s in campaign.servers.values())


def test_passes_do_not_outlast_a_decision_that_the_copy_lacks(path):
    make_ready(path)
    copy = a_copy_of(path)
    decisions.mark_done(Ledger(path), ["n1"], "other", server_opened=True, **WHO)
    take(path, "l10", ["n1"])
    amending.amend(Ledger(path), with_limit(0.5), False, **WHO)
    take(path, "l10", ["n2"], purpose="again")
    copy_over(copy, path)
    assert [server.stage for server in recovered(path).servers.values()] == ["l11", "l10"]


@pytest.mark.parametrize(
    ("decide", "said"),
    [
        (lambda it: decisions.place(it, "rack=r1", None, **WHO), "a hold on rack r1 by Ada"),
        (lambda it: decisions.retire(it, ["n1"], **WHO), "the retirement of n1"),
        (
            lambda it: decisions.mark_done(it, ["n1"], "other", "Ada", "", True),
            "the opening of n1",
        ),
        (lambda it: amending.amend(it, with_limit(2), False, **WHO), "an amendment"),
    ],
)
def test_a_decision_that_the_copy_lacks_bars_hand_over_until_a_person_goes_on(path, decide, said):
    make_ready(path)
    copy = a_copy_of(path)
    decide(Ledger(path))
    copy_over(copy, path)
    assert obstacles(Ledger(path).campaign)
    assert said in obstacles(recovered(path))[0]
    decisions.go_on(Ledger(path), "l12", **WHO)
    assert not obstacles(recovered(path))


def test_old_runs_behind_a_link_are_not_taken_up_twice(path):
    (bulk := path.with_name("bulk")).mkdir()
    path.with_name("ledger-runs").symlink_to(bulk)
    as_the_first_version_wrote(take(path, "l10", HOSTS).folder)
    assert list(recovered(path).runs) == [1]


def test_a_new_campaign_takes_up_no_run_of_the_one_before(path):
    as_the_first_version_wrote(take(path, "l10", ["n1"], ["n1"]).folder)
    take(path, "l10", ["n2"], ["n2"])
    before = Ledger(path)
    path.unlink()
    on_paper.begin(path, PROFILE, {host: {} for host in HOSTS})
    assert not recovered(path).runs
    for _ in range(2):
        with pytest.raises(SpecError, match="another campaign"):
            before.add("retried", hosts=[])


@pytest.mark.parametrize("put", [copy_over, move_in])
def test_the_dashboard_notices_another_file(path, put):
    make_ready(path)
    other, reader = a_copy_of(path), Reader(path)
    # One write to each, so that SQLite's own counter of changes is the same in both.
    Ledger(path).add("retried", hosts=[])
    Ledger(other).add("stopped", level="l10", reason="it is hot")

    def ask():
        return asyncio.run(reader.ask(lambda ledger: obstacles(ledger.campaign)))

    assert not ask()
    put(other, path)
    assert "L10 is paused" in ask()[0]
    reader.close()


@pytest.mark.parametrize("put", [copy_over, move_in])
def test_a_running_driver_takes_up_what_a_restored_ledger_lacks(path, put):
    (inventory := path.with_name("c.yaml")).write_text(
        "simulation: {system: hgx-h100}\nservers: [{hosts: 'n[1-2]', rack: r1}]"
    )
    copy, told = a_copy_of(path), []
    take(path, "l10", HOSTS, HOSTS)
    restores = [copy]
    driver = Runner(Ledger(path), LiveInventory(inventory, "l10"), told.append, "l10")
    driver.drive(beat=lambda: restores and put(restores.pop(), path))
    assert "replaced by another copy" in told[0] and "Run 1 was taken up" in "\n".join(told)
    assert set(failed(Ledger(path).campaign)) == set(HOSTS)


# With the real commands.

FILLS_DURING_L10 = """
mkdir small && mount -t tmpfs -o size=40m none small && export BURNIN_LEDGER=small/ledger.db || exit
burnin() {{ {burnin} "$@"; }}
burnin run c.yaml --length=smoke --up-to=l10 & driver=$!
until grep -qs '"event": "result"' small/ledger-runs/*/journal.jsonl; do
    kill -0 $driver || exit
    sleep 0.02
done
cat /dev/zero > small/ballast
wait $driver
flock small/.ledger.db-locks/run-1 rm small/ballast
grep -qs '"outcome": "fail"' small/ledger-runs/*/journal.jsonl || echo its own journal lacks it
cp sound.yaml c.yaml
burnin run --up-to=l10
cp small/ledger.db .
"""


def test_a_real_full_disk_loses_no_one_off_flip(machine, need):
    if subprocess.run([need("unshare"), "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this account may not mount a file system of its own")
    burnin, servers = Driven(machine), {"n[1-5]": {"rack": "r1"}}
    burnin.simulate(servers, profile={})
    shutil.copy(machine.path / "c.yaml", machine.path / "sound.yaml")
    burnin.simulate(servers, [{"fault": "bit_flip", "hosts": "n5"}], profile={})
    script = FILLS_DURING_L10.format(burnin=shlex.join(map(str, BURNIN)))
    said = machine.finish(machine.spawn(["unshare", "-rm", "sh", "-c", script])).text
    assert "its own journal lacks it" in said and "Traceback" not in said
    assert burnin.stages == {"l11": "n[1-4]", "repair": "n5"}, said


def test_a_command_on_a_restored_ledger_shows_the_later_failure_of_a_run_by_hand(machine):
    burnin = Driven(machine)
    burnin.simulate({"n[1-2]": {"rack": "r1"}}, [{"fault": "missing", "hosts": "n2"}], {})
    terms = ["--burnin-inventory=c.yaml", "--burnin-ledger=ledger.db", "--burnin-length=smoke"]
    machine.run("suites/l10/test_census.py", "--burnin-hosts=n1", *terms)
    copy = a_copy_of(burnin.path)
    machine.run("suites/l10/test_census.py", "--burnin-hosts=n2", *terms)
    copy_over(copy, burnin.path)
    said = burnin("status")
    assert burnin.stages == {"l10": "n1", "repair": "n2"}
    assert "was an older copy" in said
