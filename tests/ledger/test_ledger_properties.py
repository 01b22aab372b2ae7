"""Whatever befalls a campaign, and in whatever order, only three passes make a server ready.

Random steps are taken on a real ledger and on a model, which knows nothing of events, reports or
rejudging: it keeps each server's raw readings, and works the rest out anew from today's limits.

A second model takes its runs through real journals, while disks fill, older ledgers are put back
and clocks step. It knows only which faults were ever seen, and which of them were repaired.
"""

import itertools
import shutil
import tempfile
import time
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import on_paper
import pytest
from disks import Disks
from hardware import journal_of, xid
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import engine, providers
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from on_paper import WHO
from paper_head import PROFILE, PaperHead

from pytest_burnin.agent import after_loss
from pytest_burnin.campaign import amending, decisions
from pytest_burnin.campaign.handover_blockers import is_deliverable, obstacles
from pytest_burnin.campaign.runner.schedule import Schedule
from pytest_burnin.diagnosis.telemetry.counter_deltas import Tally
from pytest_burnin.diagnosis.telemetry.hardware_events import RunEvents
from pytest_burnin.diagnosis.telemetry.idle_events import Mark, charges_since
from pytest_burnin.ledger import opening, record_run, recovery
from pytest_burnin.ledger.blame import open_tickets
from pytest_burnin.ledger.book import OutdatedLedger
from pytest_burnin.ledger.eligibility import can_go_on_in, is_a_suspect, turn_at
from pytest_burnin.ledger.parts import unseen_since_its_repair
from pytest_burnin.ledger.rejudging import rejudged
from pytest_burnin.probes import kernel_log
from pytest_burnin.probes.privileged import Answer
from pytest_burnin.results.faults import Finding
from pytest_burnin.spec.errors import SpecError
from pytest_burnin.spec.inventory_reader import read_inventory
from pytest_burnin.spec.layer import LEVELS
from pytest_burnin.targets.monitor import History

HOSTS = ["a1", "a2", "a3", "b1", "b2"]
# By gate: its level, and the part that it measures. Each level's `health` is never amended.
OWN = {
    # No GPUs, since a miss by all of those would be the rack's or the cluster's.
    "gpu0.speed": ("l10", "{host} drive 0"),
    "gpu1.speed": ("l10", "{host} drive 1"),
    "rack.speed": ("l11", "{host} drive 0"),
    "soak.speed": ("l12", "{host} drive 1"),
}
SHARED = {
    "rack.power": ("l11", "{target}"),
    "port.rate": ("l12", "{host} port 0"),
    "links.leaf": ("l12", "{target} leaf one"),
}
GATES = OWN | SHARED
WAIVED = None
LIMITS = (70, 90, 50, WAIVED)
READINGS = (80, 80, 60, 40)  # other than a sound 100
CRASH = "xid.79"


def gates_of(level):
    return [name for name, (its, _) in GATES.items() if its == level]


def profile_of(limits):
    gates = {f"{level}.health": {"level": level, "min": 1} for level in LEVELS}
    for name, limit in limits.items():
        terms = {"waived": "not wanted"} if limit is WAIVED else {"min": limit}
        gates[name] = {"level": GATES[name][0], **terms}
    return on_paper.profile_with(gates, rack_quorum=1, cluster_quorum=1, retries=100)


# The model.


@dataclass
class Attempt:
    """One server in one run."""

    run: int
    level: str
    began: int
    serial: str
    readings: dict = field(default_factory=dict)  # by gate, of those that were measured
    crashed: bool = False
    erred: bool = False
    is_settled: bool = False

    def misses(self, limits, among=GATES):
        return {g for g, v in self.readings.items() if g in among and v < (limits[g] or 0)}

    def faults(self, limits):
        return self.misses(limits, OWN) | ({CRASH} if self.crashed else set())

    def passes(self, limits):
        is_whole = all(g in self.readings or limits[g] is WAIVED for g in gates_of(self.level))
        return is_whole and not (self.crashed or self.erred or self.misses(limits))


@dataclass
class Server:
    serial: str
    rack: str
    attempts: list = field(default_factory=list)  # those that still count
    faults: dict = field(default_factory=dict)  # unanswered attempts, by run and signature
    answered: set = field(default_factory=set)
    reset_at: int = 0
    away_at: int = 0
    seen: tuple = (None, 0)  # the serial that a run last found in it, and when that began
    retired: bool = False

    def levels_passed(self, limits):
        count = 0
        for attempt in self.attempts:
            count += count == LEVELS.index(attempt.level) and attempt.passes(limits)
        return count

    def stage(self, limits):
        by_passes = (*LEVELS, "ready")[self.levels_passed(limits)]
        return "retired" if self.retired else "repair" if self.faults else by_passes

    def back_to(self, level, now):
        self.attempts = [each for each in self.attempts if each.level < level]
        self.reset_at = now

    def blame(self, attempt, limits):
        for key in {(attempt.run, each) for each in attempt.faults(limits)} - self.answered:
            if attempt.began > self.away_at:
                self.faults[key] = attempt

    def review(self, limits):
        self.faults = {
            key: attempt
            for key, attempt in self.faults.items()
            if key[1] in attempt.faults(limits) or not attempt.is_settled
        }
        for attempt in self.attempts:
            self.blame(attempt, limits)

    def answer(self, keys):
        self.answered |= set(keys)
        return [self.faults.pop(key) for key in keys]


@dataclass
class Run:
    number: int
    level: str
    limits: dict
    targets: dict  # the attempts of each, by host
    is_resumed: bool = False


# The steps.

hosts = st.sampled_from(HOSTS)
picks = st.integers(0, 11)
mishaps = st.just([]) | st.lists(
    st.tuples(
        st.sampled_from(["low", "low", "low", "low", "crash", "error", "left out"]),
        picks,
        picks,
        st.sampled_from(READINGS),
    ),
    max_size=3,
)
each_level = st.tuples(mishaps, mishaps, mishaps)


def one_of(choices, pick):
    choices = list(choices)
    return choices[pick % len(choices)]


class Campaigning(RuleBasedStateMachine):
    seen: ClassVar = Counter()  # over all examples

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(prefix="ledger-"))
        self.clock = itertools.count(1)
        self.limits = dict.fromkeys(GATES, LIMITS[0])
        self.servers = {host: Server(f"S-{host}", host[0]) for host in HOSTS}
        self.places = {}  # by serial, the server in which it last turned up
        self.running, self.resumable = [], []
        self.stages = dict.fromkeys(HOSTS, "l10")
        self.cause, self.is_sound = "a run", True
        path = self.folder / "ledger.db"
        # As two programs would have it: the runs, and the people.
        self.runner = on_paper.begin(path, profile_of(self.limits), self.inventory)
        self.desk = on_paper.reopen(path)

    @property
    def inventory(self):
        return {
            host: {"rack": s.rack, "pallet": f"P-{host[1]}"} for host, s in self.servers.items()
        }

    @property
    def campaign(self):
        return self.desk.refresh()

    def launch(self, level, among, mishaps=(), wanted=None, **kind):
        if not (chosen := turn_at(self.runner.refresh(), level, among, wanted).hosts):
            return None
        number, began = on_paper.start(self.runner, level, chosen, **kind), next(self.clock)
        run = Run(number, level, self.limits, {})
        measured = [gate for gate in gates_of(level) if self.limits[gate] is not WAIVED]
        for host in chosen:
            server = self.servers[host]
            assert server.stage(self.limits) in (*LEVELS[LEVELS.index(level) :], "ready")
            target = {"l10": host, "l11": f"rack-{server.rack}", "l12": "cluster"}[level]
            attempt = Attempt(number, level, began, server.serial, dict.fromkeys(measured, 100))
            run.targets.setdefault(target, {})[host] = attempt
        for what, who, which, reading in mishaps:
            host, gate = one_of(chosen, who), one_of(gates_of(level), which)
            together = next(each for each in run.targets.values() if host in each)
            together[host].crashed |= what == "crash"
            together[host].erred |= what == "error"
            is_of_all = what == "left out" or "{target}" in GATES[gate][1]
            for attempt in together.values() if is_of_all else [together[host]]:
                if what == "left out":
                    attempt.readings.pop(gate, None)
                elif what == "low" and gate in attempt.readings:
                    attempt.readings[gate] = reading
        self.running.append(run)
        return run

    def report(self, run, target):
        profile, attempts = profile_of(run.limits), run.targets[target]
        members = list(attempts) if run.level != "l10" else []
        faults = [Finding("fail", CRASH, "", [h]) for h, a in attempts.items() if a.crashed]
        faults += [Finding("error", "ssh", "", [h]) for h, a in attempts.items() if a.erred]
        sound = dict.fromkeys(attempts, 1)
        results = [on_paper.judged(profile, f"{run.level}.health", target, sound, members, faults)]
        for gate in next(iter(attempts.values())).readings:
            part = GATES[gate][1].format
            values = {part(host=h, target=target): a.readings[gate] for h, a in attempts.items()}
            results.append(on_paper.judged(profile, gate, target, values, members))
        return on_paper.report_of(profile, run.level, target, results, members)

    def settle(self, run, target):
        marks = {
            host: Mark(makeup={"GPU module 1 serial": attempt.serial})
            for host, attempt in run.targets[target].items()
        }
        record_run.record_reports(self.runner, run.number, [self.report(run, target)], marks)
        attempts, self.cause = run.targets.pop(target), "a run"
        for host, attempt in attempts.items():
            self.notice_parts(host, attempt, run.is_resumed)
        for host, attempt in attempts.items():
            server, attempt.is_settled = self.servers[host], True
            server.blame(attempt, self.limits)
            if attempt.began > server.reset_at:
                server.attempts = [*(a for a in server.attempts if a.run != run.number), attempt]
            server.review(self.limits)
        if any(attempt.erred for attempt in attempts.values()):
            self.resumable.append(replace(run, targets={target: attempts}, is_resumed=True))
        if not run.targets:
            on_paper.end(self.runner, run.number)
            self.running.remove(run)

    def notice_parts(self, host, attempt, is_resumed):
        server, (before, _) = self.servers[host], self.servers[host].seen
        server.seen = attempt.serial, attempt.began
        if before == attempt.serial:
            return
        if before and server.attempts:
            had_it_throughout = attempt.level == "l10" and not is_resumed
            server.back_to("l10", server.reset_at if had_it_throughout else next(self.clock))
        donor = self.servers[self.places.get(attempt.serial, host)]
        self.places[attempt.serial] = host
        serial, when = donor.seen
        if serial == attempt.serial and when < attempt.began and donor.attempts:
            donor.back_to("l10", next(self.clock))

    def finish(self, run):
        for target in list(run.targets) if run else ():
            self.settle(run, target)

    @initialize(levels=each_level, count=st.sampled_from([3, 3, 2, 1, 0]))
    def come_some_way(self, levels, count):
        self.drive(levels=levels[:count])

    @rule(levels=each_level)
    def drive(self, levels):
        for level, its in zip(LEVELS, levels, strict=False):
            self.finish(self.launch(level, HOSTS, its))
            self.agrees_with_the_model()

    @rule(how=st.sampled_from(["repair", "void"]), levels=each_level)
    def clear_the_desk_and_drive(self, how, levels):
        while tickets := self.campaign.open_tickets:
            self.close(tickets[0], how)
            self.agrees_with_the_model()
        self.drive(levels=levels)

    @rule(level=st.sampled_from(LEVELS), without=st.sets(hosts), mishaps=mishaps)
    def start_a_run(self, level, without, mishaps):
        self.launch(level, [host for host in HOSTS if host not in without], mishaps)

    @rule(level=st.sampled_from(LEVELS), without=st.sets(hosts, max_size=2), mishaps=mishaps)
    def start_a_run_again(self, level, without, mishaps):
        among = [host for host in HOSTS if host not in without]
        self.launch(level, among, mishaps, bool, purpose="again")

    @precondition(lambda self: self.running)
    @rule(pick=picks, whole=st.booleans())
    def settle_a_run_or_a_target(self, pick, whole):
        run = one_of(self.running, pick)
        self.finish(run) if whole else self.settle(run, one_of(run.targets, pick))

    @precondition(lambda self: self.running)
    @rule()
    def open_tickets_before_the_runs_end(self):
        for run in self.running:
            for target, attempts in run.targets.items():
                with self.runner.writing() as campaign:
                    record, report = campaign.runs[run.number], self.report(run, target)
                    then = campaign.profile_of(record.gates)
                    report = rejudged(report, run.level, "full", then, campaign.profile)
                    open_tickets(self.runner, record, report)
                for host, attempt in attempts.items():
                    self.servers[host].blame(attempt, self.limits)

    @precondition(lambda self: self.resumable)
    @rule()
    def resume_a_run(self):
        run, campaign = self.resumable.pop(), self.runner.refresh()
        record, [attempts] = campaign.runs[run.number], run.targets.values()
        is_free = all(can_go_on_in(campaign, record, host) for host in attempts)
        if record.ended and record.gates == campaign.gates and is_free:
            on_paper.start(self.runner, run.level, attempts, number=run.number)
            for host, attempt in attempts.items():
                attempts[host] = replace(attempt, erred=False, serial=self.servers[host].serial)
            self.running.append(run)
            self.seen["resumed"] += 1

    @rule(kill=st.booleans())
    def restart(self, kill):
        """The runs may die with it, and leave no journal."""
        before = self.runner.refresh()
        self.runner.close()
        self.runner = on_paper.reopen(self.runner.path)
        for name in ("servers", "runs", "reports", "tickets", "holds", "wholes", "amendments"):
            assert getattr(self.runner.campaign, name) == getattr(before, name)
        if kill:
            assert len(recovery.recover(self.runner)) == len(self.running)
            self.running.clear()

    def close(self, ticket, how, replaced=False):
        now, self.cause = next(self.clock), how
        keys = [(failure.run, failure.signature) for failure in ticket.failures]
        if how == "void":
            decisions.void(self.desk, [str(ticket.id)], None, [], **WHO)
        else:
            action, opened = ("replace" if replaced else "reseat"), replaced and bool(ticket.host)
            decisions.mark_done(self.desk, [str(ticket.id)], action, **WHO, server_opened=opened)
        if not (server := self.servers.get(ticket.host)):
            return
        attempts = server.answer(keys) if ticket.kind == "server" else []
        if how == "void" and attempts:
            server.back_to(min(attempt.level for attempt in attempts), now)
        elif how == "repair" and (attempts or replaced):
            server.back_to("l10", now)
            server.away_at = now
            server.serial = f"S{now}" if replaced else server.serial

    @precondition(lambda self: self.campaign.open_tickets)
    @rule(pick=picks, replaced=st.booleans())
    def repair(self, pick, replaced):
        self.close(one_of(self.campaign.open_tickets, pick), "repair", replaced)

    @precondition(lambda self: self.campaign.open_tickets)
    @rule(pick=picks)
    def void(self, pick):
        self.close(one_of(self.campaign.open_tickets, pick), "void")

    @rule(host=hosts)
    def retire_or_bring_back(self, host):
        server, now = self.servers[host], next(self.clock)
        if server.retired:
            decisions.mark_done(self.desk, [host], "return", **WHO, server_opened=False)
            server.back_to("l10", now)
        else:
            decisions.retire(self.desk, [host], **WHO)
            server.answer(list(server.faults))
        server.retired, server.reset_at, server.away_at = not server.retired, now, now
        self.cause = "retirement"

    def amend_to(self, limits, is_a_trial=False):
        if limits == self.limits:
            return
        before = {host: server.stage(self.limits) for host, server in self.servers.items()}
        amendment = amending.amend(self.desk, profile_of(limits), False, *WHO.values(), is_a_trial)
        if not is_a_trial:
            self.limits, self.cause = limits, "an amendment"
            for server in self.servers.values():
                server.review(limits)
            moves = {h: [before[h], s.stage(limits)] for h, s in self.servers.items()}
            assert amendment.changed == {h: m for h, m in moves.items() if m[0] != m[1]}

    @rule(gate=st.sampled_from(list(GATES)), limit=st.sampled_from(LIMITS), trial=st.booleans())
    def amend_a_gate(self, gate, limit, trial):
        self.amend_to(self.limits | {gate: limit}, trial)

    @rule(limit=st.sampled_from(LIMITS))
    def amend_every_gate(self, limit):
        self.amend_to(dict.fromkeys(GATES, limit))

    @rule(host=hosts, other=hosts)
    def change_a_part_and_tell_nobody(self, host, other):
        one, two = self.servers[host], self.servers[other]
        if host == other:
            one.serial = f"S{next(self.clock)}"
        else:
            one.serial, two.serial = two.serial, one.serial

    @rule(host=hosts)
    def move_to_the_other_rack(self, host):
        server, self.cause = self.servers[host], "a move"
        server.rack = "b" if server.rack == "a" else "a"
        opening.deliver(self.desk, self.inventory, "")
        server.back_to("l10", next(self.clock))

    @rule(level=st.sampled_from(LEVELS), mishaps=mishaps)
    def place_or_release_a_hold(self, level, mishaps):
        if holds := self.campaign.open_holds:
            decisions.release(self.desk, str(holds[0].id), **WHO)
        else:
            hold = decisions.place(self.desk, "pallet=P-1", level, **WHO).id
            suspects = is_a_suspect(self.campaign, hold)
            self.launch(level, HOSTS, mishaps, suspects, purpose="hold", hold=hold)

    @invariant()
    def agrees_with_the_model(self):
        self.is_sound = False
        for host, standing in self.campaign.servers.items():
            server = self.servers[host]
            assert standing.stage == server.stage(self.limits), host
            assert len(standing.passes) == server.levels_passed(self.limits), host
            if standing.stage == "ready":
                self.require_three_passes_since_all_that_befell(server)
            if is_deliverable(standing):
                self.require_a_pass_since_each_shared_fault(server)
            if (was := self.stages[host]) != standing.stage and "ready" in (was, standing.stage):
                self.seen[f"{'no longer ' * (was == 'ready')}ready after {self.cause}"] += 1
                self.seen["ready once more"] += was != "ready" and bool(server.reset_at)
            self.stages[host] = standing.stage
        self.is_sound = True

    def require_three_passes_since_all_that_befell(self, server):
        passes = iter([each for each in server.attempts if each.passes(self.limits)])
        assert all(any(each.level == level for each in passes) for level in LEVELS)
        for attempt in server.attempts:
            assert not attempt.faults(self.limits)
            assert attempt.began > server.away_at and attempt.serial == server.seen[0]

    def require_a_pass_since_each_shared_fault(self, server):
        for place, attempt in enumerate(server.attempts):
            if missed := attempt.misses(self.limits, SHARED):
                later = [each for each in server.attempts[place:] if each.passes(self.limits)]
                assert attempt.level in {each.level for each in later}, missed

    @invariant()
    def no_server_is_in_two_runs(self):
        taken = [(h, r.number) for r in self.running for each in r.targets.values() for h in each]
        assert len(taken) == len(dict(taken))
        assert {h: s.run for h, s in self.campaign.servers.items() if s.run} == dict(taken)
        held = [(host, run.id) for run in self.campaign.open_runs for host in run.held]
        assert sorted(held) == sorted(taken)

    def require_a_way_to_the_end(self):
        """Nothing that has happened can keep sound servers from being delivered."""
        for run in list(self.running):
            self.finish(run)
        for host in (host for host, server in self.servers.items() if server.retired):
            self.retire_or_bring_back(host=host)
        while tickets := self.campaign.open_tickets:
            self.close(tickets[0], "repair")
        erred = [host for host, server in self.campaign.servers.items() if server.errors]
        self.finish(self.launch("l10", erred, (), bool, purpose="again"))  # the driver's census
        for level in LEVELS * 3:  # a run that finds a part changed sends its server back
            self.finish(self.launch(level, HOSTS))
        assert all(map(is_deliverable, self.campaign.servers.values()))

    def teardown(self):
        try:
            if self.is_sound:
                self.require_a_way_to_the_end()
        finally:
            self.runner.close()
            self.desk.close()
            shutil.rmtree(self.folder)


def explore(model, examples, steps, monkeypatch):
    # Hypothesis draws on the literals of whichever modules are loaded, so no seed would hold.
    monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)
    # It also remembers those that it found for an earlier test.
    monkeypatch.setattr(providers, "CONSTANTS_CACHE", {})
    # Three examples in four would be near copies of the one before, and cover little that is new.
    monkeypatch.setattr(engine.ConjectureRunner, "generate_mutations_from", lambda *_: None)
    monkeypatch.setattr("os.fsync", lambda _: None)  # these tests cut no power
    seeded = settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=examples,
        stateful_step_count=steps,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
    )
    model.seen.clear()
    run_state_machine_as_test(model, settings=seeded)
    return model.seen


@pytest.mark.long
def test_only_three_passes_in_order_make_a_server_ready(monkeypatch):
    seen = explore(Campaigning, 100, 50, monkeypatch)
    assert seen["ready after a run"] >= 400
    assert seen["ready once more"] >= 100
    for cause in ("a run", "an amendment", "a move"):
        assert seen[f"no longer ready after {cause}"] >= 10
    assert seen["ready after an amendment"] >= 10
    assert not seen["ready after void"] and not seen["ready after repair"]


# Orders that chance seldom finds, against the same model.

MARGINAL_A1, BAD_A1 = [("low", 0, 0, 80)], [("low", 0, 0, 60)]


@pytest.fixture
def campaigning():
    machine = Campaigning()
    yield machine
    machine.agrees_with_the_model()
    machine.teardown()


def test_a_void_goes_back_to_the_lowest_level_on_its_ticket(campaigning):
    campaigning.drive(levels=[MARGINAL_A1, BAD_A1])
    campaigning.amend_every_gate(limit=90)
    campaigning.void(pick=0)
    campaigning.amend_every_gate(limit=70)
    assert campaigning.campaign.servers["a1"].stage == "l10"


def test_a_ticket_from_gates_that_came_and_went_within_a_run_is_lifted(campaigning):
    run = campaigning.launch("l10", HOSTS, MARGINAL_A1)
    campaigning.amend_every_gate(limit=90)
    campaigning.open_tickets_before_the_runs_end()
    campaigning.amend_every_gate(limit=70)
    campaigning.finish(run)
    assert campaigning.campaign.tickets[1].closing.how == "amended"


def test_a_racks_fault_stays_with_the_rack_when_a_server_has_moved(campaigning):
    campaigning.drive(levels=[[], [("low", 0, 1, 80)], []])
    campaigning.move_to_the_other_rack(host="a1")
    campaigning.amend_every_gate(limit=90)
    assert campaigning.campaign.tickets[1].behind == ["a2", "a3"]


def test_an_amendment_can_undo_the_pass_that_met_a_recheck(campaigning):
    campaigning.drive(levels=[[], [], []])
    campaigning.amend_a_gate(gate="soak.speed", limit=WAIVED, trial=False)
    campaigning.start_a_run_again(level="l12", without=(), mishaps=[("low", 0, 2, 60)])
    campaigning.finish(campaigning.running[0])
    campaigning.clear_the_desk_and_drive(how="repair", levels=[[], [], []])
    campaigning.amend_a_gate(gate="soak.speed", limit=70, trial=False)
    assert not any(map(is_deliverable, campaigning.campaign.servers.values()))


@pytest.mark.parametrize(("other", "stage"), [("b1", "l11"), ("a1", "l10")])
def test_a_resumed_run_passes_a_server_only_with_the_parts_it_began_on(campaigning, other, stage):
    campaigning.drive(levels=[[("error", 0, 0, 0)]])
    campaigning.change_a_part_and_tell_nobody(host=other, other=other)
    campaigning.resume_a_run()
    campaigning.finish(campaigning.running[0])
    assert campaigning.campaign.servers["a1"].stage == stage


# Full disks, restored ledgers and clocks that step.

FEW = ["a1", "a2", "b1"]
INVENTORY = """
simulation: {system: hgx-h100}
servers: [{hosts: 'a[1-2]', rack: a}, {hosts: b1, rack: b}]
"""
DAY = 86400

few = st.sampled_from(FEW)
fates = st.fixed_dictionaries(
    {
        "flips": st.none() | picks,
        "disk": st.sampled_from([None, "full", "loses"]),
        "other_disk": st.sampled_from(["has room", "is full", "is out of reach"]),
        "ending": st.sampled_from(["ends", "is interrupted", "is killed", "is killed", "goes on"]),
    }
)


@dataclass
class Hardware:
    """What is true of one server."""

    boots: dict = field(default_factory=lambda: {"boot0": []})
    uptime: int = 0
    wrapped_at: int = 0  # its ring has lost the records before this
    faults: int = 0  # that were seen or logged since its last repair
    unknowable: dict = field(default_factory=dict)  # by level, the run that lost its findings
    was_ever_faulty: bool = False
    has_a_gap: bool = False

    @property
    def boot(self):
        return list(self.boots)[-1]

    def log(self, line):
        self.uptime += 1
        self.boots[self.boot].append((self.uptime, line, time.time()))

    def ring(self):
        entries = enumerate(self.boots[self.boot])
        return [kernel_log.Record(n, f"[{at}.0] {line}") for n, (at, line, _) in entries][
            self.wrapped_at :
        ]


class Weathering(RuleBasedStateMachine):
    seen: ClassVar = Counter()

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(prefix="ledger-"))
        self.path, self.disks = self.folder / "ledger.db", Disks(self.folder)
        self.patch, self.now = pytest.MonkeyPatch(), itertools.count(1_800_000_000)
        self.patch.setattr(time, "time", lambda: float(next(self.now)))
        self.patch.setattr(
            "pytest_burnin.plugin.head.ledger_sync.refresh_ticket_page", lambda _: None
        )
        (file := self.folder / "c.yaml").write_text(INVENTORY)
        self.inventory = read_inventory(file)
        self.driver = on_paper.begin(self.path, PROFILE, self.inventory.attributes)
        self.servers = {host: Hardware() for host in FEW}
        for server in self.servers.values():
            server.log("Linux version 6.8.0")
        self.copies, self.live, self.numbers, self.resumed = [], [], {}, set()
        self.is_sound = False
        self.take_a_copy()

    @property
    def campaign(self):
        """As the driver has it at the top of its loop."""
        try:
            self.driver.refresh()
        except OutdatedLedger:
            self.seen["noticed a restore"] += 1
        recovery.recover(self.driver)
        return self.driver.campaign

    def next_job(self):
        schedule = Schedule(self.campaign, self.inventory, time.time(), resumed=self.resumed)
        return schedule.next_job() or (None if self.live else schedule.closing_job())

    def start(self, level, hosts, **kind):
        head = PaperHead(self.path, level, hosts, **kind)
        assert self.numbers.setdefault(head.number, head.folder) == head.folder
        return head

    def start_a_job(self, job):
        if job.kind != "resume":
            purpose = "turn" if job.kind == "turn" else "again"
            return self.start(
                job.level, job.hosts, purpose=purpose, is_a_census=job.kind == "census"
            )
        self.resumed.add((job.number, self.driver.campaign.runs[job.number].ended))
        try:
            return self.start(job.level, job.hosts, resumes=job.number)
        except SpecError:  # its servers take a new run instead
            return None

    def look_back(self, head):
        """The agent's and the worker's own rules, over a modelled ring and journal."""
        for host in head.hosts:
            server, history = self.servers[host], History.unpack(head.run.histories.get(host, ""))
            printed = Answer(0, journal_of(server.boots).encode(), "")
            self.patch.setattr(kernel_log, "read_all", lambda _, its=server: its.ring())
            reading = SimpleNamespace(wait=lambda printed=printed: printed)
            self.patch.setattr(kernel_log, "Reading", lambda *_, reading=reading: reading)
            if mark := history.before:
                testimony = after_loss.look_back(asdict(mark), server.boot, [])
                for charge in charges_since(mark, testimony, [], {}, {"xid.events"}):
                    head.see(host, charge.signature, charge.severity)
                    self.seen[f"found {charge.signature}"] += 1
                history.before, history.gap_before = None, testimony["gap"]
            elif history.tally.parts:
                continue  # it is resumed
            last, at = server.ring()[-1].sequence, server.uptime + 0.5
            history.events = RunEvents(server.boot, last + 1, last, began_at=at, read_at=at)
            history.tally = Tally({"host": {}})
            head.journal.add_history(host, history.pack())

    def go_through(self, head, flips=None, disk=None, other_disk="has room", ending="ends"):
        if not head:
            return
        self.look_back(head)
        head.take("test_census.py")
        self.disks.trouble, self.disks.other_is_full = disk, other_disk == "is full"
        failures = self.disks.failures
        head.take("test_load.py")
        is_destroyed = disk and other_disk == "is full" and ending != "goes on"
        if flips is not None:
            head.see(host := one_of(head.hosts, flips))
            (server := self.servers[host]).was_ever_faulty = True
            server.faults += not is_destroyed
            if is_destroyed:  # no disk has it, so only a new run of the whole level can answer
                server.unknowable[head.level] = max(self.numbers)
            self.seen[f"a flip, disk {disk}, other disk {other_disk}"] += 1
        if ending == "goes on":
            self.live.append(head)
        elif ending == "is killed":
            head.die()
        else:
            head.end("interrupted" if ending == "is interrupted" else None, not disk)
            for host in head.hosts if ending == "ends" and not head.is_a_census else ():
                self.answer_for_what_was_lost(host, head)
        self.disks.trouble, self.disks.other_is_full = None, False
        if ending == "goes on":
            head.journal.sync()
        if other_disk == "is out of reach" and disk and ending != "goes on":
            with self.disks.other_out_of_reach():
                # A resumed run that had no load left may have had nothing to write.
                assert self.campaign.runs[head.number].is_lost == (self.disks.failures > failures)

    def answer_for_what_was_lost(self, host, head):
        if head.number > self.servers[host].unknowable.get(head.level, 0):
            self.servers[host].unknowable.pop(head.level, None)

    @initialize(is_ready=st.booleans())
    def come_some_way(self, is_ready):
        if is_ready:
            self.drive_and_hand_over()
            self.take_a_copy()

    @rule(fate=fates)
    def take_the_next_job(self, fate):
        if job := self.next_job():
            self.go_through(self.start_a_job(job), **fate)

    @rule(level=st.sampled_from(LEVELS), fate=fates)
    def take_a_level_again(self, level, fate):
        if hosts := turn_at(self.campaign, level, FEW, bool, True, True).hosts:
            self.go_through(self.start(level, hosts, purpose="again"), **fate)

    @rule(fate=fates, pick=picks, disk=st.sampled_from(["full", "loses"]))
    def see_a_flip_while_the_disk_fails(self, fate, pick, disk):
        """The other steps meet some of these cases so seldom that a seed may miss them."""
        fate = {**fate, "flips": pick, "disk": disk}
        if job := self.next_job():
            self.go_through(self.start_a_job(job), **fate)
        else:
            self.take_a_level_again(level=one_of(LEVELS, pick), fate=fate)

    @rule()
    def take_a_copy(self):
        self.copies.append(shutil.copyfile(self.path, self.folder / f"copy{len(self.copies)}"))

    @rule(pick=picks, in_place=st.booleans())
    def restore_a_copy(self, pick, in_place):
        target = self.path if in_place else self.folder / "new"
        shutil.copyfile(one_of(self.copies, pick), target).replace(self.path)

    @rule(days=st.sampled_from([-400, -1, 1]))
    def step_the_clock(self, days):
        self.now = itertools.count(next(self.now) + days * DAY)

    def is_idle_and_watched(self, host):
        """A server answers for its log from its first finished run on."""
        server = self.campaign.servers[host]
        return server.run is None and server.is_in_play and server.passes and not server.errors

    @rule(host=few, step=st.sampled_from([0, -1]), logs=st.booleans(), reboots=st.integers(0, 2))
    def befall_a_server_between_runs(self, host, step, logs, reboots):
        if self.is_idle_and_watched(host):
            self.step_the_clock(days=step)
            server = self.servers[host]
            if logs:
                server.log(xid(0, 79))
                server.faults, server.was_ever_faulty = server.faults + 1, True
            for _ in range(reboots):
                server.log("systemd-shutdown[1]: Syncing filesystems and block devices.")
                server.boots[f"boot{len(server.boots)}"] = []
                server.uptime = server.wrapped_at = 0
                server.log("Linux version 6.8.0")

    @rule(host=few, is_journalled=st.booleans())
    def wrap_a_ring(self, host, is_journalled):
        if self.is_idle_and_watched(host):
            server = self.servers[host]
            server.log("chatter" if is_journalled else "Missed 5 kernel messages")
            server.log("more chatter")
            server.wrapped_at = len(server.boots[server.boot]) - 1
            server.has_a_gap |= not is_journalled

    @rule()
    def repair_what_has_a_ticket(self):
        campaign = self.campaign
        for host in {
            t.host: None for t in campaign.open_tickets if not campaign.servers[t.host].run
        }:
            server = self.servers[host]
            assert server.was_ever_faulty
            decisions.mark_done(self.driver, [host], "replace", **WHO, server_opened=False)
            server.faults, server.unknowable, server.has_a_gap = 0, {}, False

    @rule()
    def drive_and_hand_over(self):
        self.can_be_handed_over()

    def can_be_handed_over(self):
        self.is_sound = False
        while self.live:
            (head := self.live.pop()).end()
            for host in head.hosts if not head.is_a_census else ():
                self.answer_for_what_was_lost(host, head)
        for _ in range(20):
            if job := self.next_job():
                self.go_through(self.start_a_job(job))
        if not obstacles(self.campaign):
            self.go_through(self.start("l10", FEW, purpose="again", is_a_census=True))
        if is_handed_over := not obstacles(self.campaign):
            self.seen["handed over"] += 1
            for host, server in self.servers.items():
                assert not server.faults and not server.unknowable, host
                assert not server.has_a_gap or unseen_since_its_repair(self.driver, host), host
                self.seen["a gap in the report"] += server.has_a_gap
        self.is_sound = True
        return is_handed_over

    def teardown(self):
        try:
            # No weather keeps sound servers from being delivered, once the others are repaired.
            for _ in range(4 * self.is_sound):
                if self.can_be_handed_over():
                    break
                self.repair_what_has_a_ticket()
            else:
                assert not self.is_sound, obstacles(self.campaign)
        finally:
            for head in self.live:
                head.die()
            self.driver.close()
            self.patch.undo()
            self.disks.close()
            shutil.rmtree(self.folder)

    @invariant()
    def no_sound_server_has_a_ticket(self):
        self.is_sound = False
        for ticket in self.driver.campaign.tickets.values():
            assert self.servers[ticket.host].was_ever_faulty
        self.is_sound = True


@pytest.mark.long
def test_no_server_is_handed_over_with_a_fault_that_was_ever_seen(monkeypatch):
    seen = explore(Weathering, 45, 20, monkeypatch)
    assert seen["handed over"] >= 60
    for disk in ("full", "loses"):
        for other in ("has room", "is full", "is out of reach"):
            assert seen[f"a flip, disk {disk}, other disk {other}"]
    assert (
        min(seen[each] for each in ("noticed a restore", "found xid.79", "a gap in the report"))
        >= 5
    )
