"""What the driver would start, on campaigns whose readings are made up."""

import on_paper
import pytest
from on_paper import WHO

from pytest_burnin.campaign import decisions
from pytest_burnin.campaign.handover_blockers import deliverable, obstacles
from pytest_burnin.campaign.runner.loop import RetryGuard
from pytest_burnin.campaign.runner.schedule import Job, Schedule
from pytest_burnin.diagnosis.telemetry.idle_events import Mark
from pytest_burnin.ledger import record_run
from pytest_burnin.ledger.parts import mark_for_a_run
from pytest_burnin.results.faults import Finding
from pytest_burnin.spec.inventory import Delivered, Inventory, LauncherSpec, MaxLoaded
from pytest_burnin.spec.layer import LEVELS

SERVERS = {f"{rack}{n}": {"rack": rack} for rack in "ab" for n in (1, 2, 3)}
FAR_AHEAD = 1e12


class Paper:
    def __init__(self, path, caps=None, **rules):
        gates = {f"{level}.health": {"level": level, "min": 1} for level in LEVELS}
        self.ledger = on_paper.begin(path, on_paper.profile_with(gates, **rules), SERVERS)
        servers = [Delivered(host, attributes) for host, attributes in SERVERS.items()]
        self.inventory = Inventory(servers, LauncherSpec(), max_loaded=MaxLoaded(**caps or {}))
        self.faults = {}  # by level

    @property
    def campaign(self):
        return self.ledger.campaign

    def due(self):
        schedule = Schedule(self.campaign, self.inventory, FAR_AHEAD)
        return schedule.next_job() or (None if self.campaign.open_runs else schedule.closing_job())

    def start(self, job):
        purpose = job.kind if job.kind in ("turn", "hold") else "again"
        return on_paper.start(self.ledger, job.level, job.hosts, purpose, job.number or None)

    def finish(self, number, marks=None):
        run, groups, profile = self.campaign.runs[number], {}, self.campaign.profile
        for host in run.servers:
            target = {"l10": host, "l11": host[0], "l12": "cluster"}[run.level]
            groups.setdefault(target, []).append(host)
        reports = []
        for target, hosts in groups.items():
            members = hosts if run.level != "l10" else []
            faults = [f for f in self.faults.get(run.level, ()) if f.parts[0] in (target, *hosts)]
            values = dict.fromkeys(hosts, 1)
            result = on_paper.judged(
                profile, f"{run.level}.health", target, values, members, faults
            )
            reports.append(on_paper.report_of(profile, run.level, target, [result], members))
        record_run.record_reports(self.ledger, number, reports, marks or {})
        self.ledger.add("ended", run=number, stopped=None, can_resume=False)

    def drive(self):
        jobs = []
        while job := self.due():
            self.finish(self.start(job))
            jobs.append((job.kind, job.level, " ".join(job.hosts)))
            assert len(jobs) < 20
        return jobs


@pytest.fixture
def paper(tmp_path):
    return lambda **terms: Paper(tmp_path / "ledger.db", **terms)


def fail(part, signature="xid.79"):
    return Finding("fail", signature, "", [part])


def test_a_rack_does_not_wait_for_another_racks_servers(paper):
    it = paper()
    first, second = (on_paper.start(it.ledger, "l10", hosts) for hosts in (["a1"], ["b1"]))
    it.finish(it.start(it.due()))
    assert it.due() is None
    it.finish(first)
    assert it.due() == Job("turn", "l11", ("a1", "a2", "a3"))
    assert it.campaign.runs[second].ended is None


def test_max_loaded_holds_across_runs(paper):
    it = paper(caps={"total": 3, "per_feed": 2})
    first = it.start(job := it.due())
    assert (job.hosts, it.due()) == (("a1", "a2", "b1"), None)
    it.finish(first)
    assert it.due().hosts == ("a3", "b2", "b3")


def test_a_rack_below_its_quorum_is_still_run_whole_as_delivered(paper):
    it = paper(rack_quorum="100%", ready=5)
    it.faults["l12"] = [fail("a1")]
    assert it.drive()[-2:] == [("whole", "l11", "a2 a3"), ("whole", "l12", "a2 a3 b1 b2 b3")]
    assert obstacles(it.campaign) == []


def test_the_ticket_of_a_retired_rack_is_in_nobodys_way(paper):
    it = paper(cluster_quorum=2, ready=2)
    it.faults = {"l11": [fail("a", "rack.power")], "l12": [fail("b1")]}
    it.drive()
    decisions.retire(it.ledger, ["a[1-3]"], **WHO)
    it.drive()
    assert (len(it.campaign.open_tickets), obstacles(it.campaign)) == (2, [])


def test_a_suspect_that_erred_is_judged_before_it_is_delivered(paper):
    it = paper(retries=0)
    it.drive()
    hold = decisions.place(it.ledger, "rack=a", "l12", **WHO)
    it.faults["l12"] = [Finding("error", "ssh", "", ["a1"])]
    it.drive()
    decisions.release(it.ledger, str(hold.id), **WHO)
    assert decisions.retry(it.ledger) == ["a1"]
    assert "a1" not in [server.host for server in deliverable(it.campaign)]
    it.faults.clear()
    assert it.drive()[0][:2] == ("turn", "l12")
    assert obstacles(it.campaign) == []


def test_a_fruitless_job_is_barred_until_a_person_asks_again(paper):
    it, setbacks = paper(retries=0), RetryGuard()
    job = it.due()
    assert [bool(setbacks.about_to_start(it.campaign, job)) for _ in range(3)] == [0, 0, 1]
    assert ("turn", "l10", "a1") in setbacks.barred(it.campaign)
    it.ledger.add("retried", hosts=["a1"])
    assert not setbacks.barred(it.campaign)
    assert not setbacks.about_to_start(it.campaign, job)


def test_a_reboot_before_a_resume_is_left_for_the_next_run_to_judge(paper):
    it = paper()
    it.faults["l10"] = [Finding("error", "run.cut_short", "", ["a1"])]
    number = on_paper.start(it.ledger, "l10", ["a1"])
    it.finish(number, {"a1": Mark("first", 7)})
    on_paper.start(it.ledger, "l10", ["a1"], number=number)
    it.finish(number, {"a1": Mark("second", 2)})
    mark = mark_for_a_run(it.ledger, "a1")
    assert (mark.boot, mark.logged_to, mark.may_have_rebooted) == ("first", 7, False)
