"""A hall that slows every server is one error. A server that is slow by itself is ticketed."""

import json
from dataclasses import replace

import pytest
import yaml
from campaigns import SIGNED, Driven
from test_among_servers import BF16, H100, H200, compared, judged, site_profile

from pytest_burnin.gates.peers import Peers
from pytest_burnin.ledger.rejudging import rejudged
from pytest_burnin.ledger.report import Report, as_run

WORST = "compute.worst_tflops.bf16"


def report_of(host, speeds, profile=H200, gate=BF16):
    gpus = {f"GPU {n}": speed for n, speed in enumerate(speeds)}
    return Report(host, [], [], [], [judged(profile, gate, host, lambda g: g.check(gpus))], [])


def condemned(*results):
    return {part for r in results for f in r.findings if f.severity == "fail" for part in f.parts}


@pytest.mark.parametrize(
    ("speeds", "failed"),
    [
        ([452], ""),
        ([452] * 2, ""),
        ([452] * 5, ""),
        ([515, 518, 521, 524, 527], ""),  # on both sides of the floor
        ([452] * 4 + [646] * 3, ""),
        ([452, 646], "a"),
        ([515, 646, 646], "a"),
        ([452, 452, 646, 646], "ab"),
        ([320, 452, 452], "a"),
        ([452, 536, 536, 536], "a"),
    ],
)
@pytest.mark.parametrize("profile", [H100, H200], ids=["provisional", "firm"])
def test_a_server_under_the_floor_fails_only_if_it_is_behind_its_fleet(profile, speeds, failed):
    reports = [report_of(h, [s] * 8, profile) for h, s in zip("abcdefg", speeds, strict=False)]
    peers = Peers([as_run(reports)])
    among = compared(f"fleet.{BF16}", lambda fleet: fleet.percent_below(BF16), peers, profile)
    own = [report.results[0] for report in reports]
    assert {part.host for part in condemned(*own, *among)} == set(failed)
    assert [result.outcome != "pass" for result in own] == [speed < 520 for speed in speeds]


def test_a_sites_high_floor_condemns_a_server_in_a_sound_hall(tmp_path):
    profile = site_profile(tmp_path, gates={BF16: {"min": 600}})
    reports = [report_of(h, [s] * 8, profile) for h, s in {"a": 575, "b": 620, "c": 620}.items()]
    peers = Peers([as_run(reports)])
    among = compared(f"fleet.{BF16}", lambda fleet: fleet.percent_below(BF16), peers, profile)
    assert [result.outcome for result in among] == ["fail", "pass", "pass"]


@pytest.mark.parametrize(
    ("speeds", "slow"),
    [([452] + [646] * 7, 1), ([452] * 5 + [646] * 3, 5), ([400] + [452] * 7, 1)],
)
def test_gpus_behind_their_neighbours_fail_at_once(speeds, slow):
    assert condemned(*report_of("a", speeds).results) == {f"a GPU {n}" for n in range(slow)}


@pytest.mark.parametrize(
    "gates",
    [
        {"fleet.speed": {"waived": "agreed"}},
        {f"fleet.{BF16}": {"waived": "agreed"}},
        {BF16: {"healthy": None}},
        {BF16: {"min": 620}},  # the fleet's gates would not speak at this speed
    ],
)
def test_a_floor_is_firm_where_the_fleet_cannot_decide(tmp_path, gates):
    profile = site_profile(tmp_path, "hgx-h200", gates=gates)
    assert len(condemned(*report_of("a", [profile.gates[BF16].min - 9] * 8, profile).results)) == 8


@pytest.mark.parametrize(("sustained", "failures"), [(420, 0), (646, 8)])
def test_confirming_the_floors_tickets_a_stall_and_no_slow_hall(tmp_path, sustained, failures):
    firm = site_profile(tmp_path, gates={"compute.*tflops.*": {"provisional": False}})
    steady, worst = report_of("a", [sustained] * 8, H100), report_of("a", [410] * 8, H100, WORST)
    both = replace(steady, results=steady.results + worst.results)
    assert len(condemned(*rejudged(both, "l10", "smoke", H100, firm).results)) == failures


def slow(hosts, size, **more):
    return {"fault": "slow", "hosts": hosts, "gpu": "all", "size": size, **more}


def simulate(machine, faults, *arguments, servers="g[1-3]"):
    simulation = {"system": "hgx-h200", "faults": faults}
    inventory = {"simulation": simulation, "servers": [{"hosts": servers, "rack": "r"}]}
    machine.blank_plots()
    machine.write("c.json", json.dumps(inventory))
    return machine.run(*arguments, "--burnin-inventory=c.json", "-q", "--tb=no")


def test_a_fleet_under_its_firm_floors_is_one_error(machine):
    run = simulate(machine, [slow("g[1-3]", "35%")], "suites/l10", "-k", "speed or worst_window")
    assert run.findings() == {("error", "fleet.speed", "the fleet")}


def test_a_campaign_tickets_only_the_server_that_is_behind_a_slow_fleet(machine):
    burnin, profile = Driven(machine), {"extends": "hgx-h200", "campaign": {"retries": 0}}
    simulation = {"system": "hgx-h200", "faults": [slow("g[1-2]", "35%"), slow("g3", "55%")]}
    burnin.simulate({"g[1-3]": {}}, profile=profile, simulation=simulation)
    machine.blank_plots()
    burnin.run("--up-to=l10", code=1)
    campaign = burnin.campaign
    assert {ticket.host for ticket in campaign.open_tickets} == {"g3"}
    (why,) = {campaign.servers[host].error for host in ("g1", "g2")}
    assert why.startswith("fleet.speed: the fleet: the median of 3 servers")


@pytest.mark.parametrize(
    ("level", "servers", "slowed", "size", "erring"),
    [
        ("l11", "g[1-3]", "g[1-3]", "13%", {("error", "rack.speed", "r")}),
        ("l12", "g[1-3]", "g[1-3]", "13%", {("error", "cluster.speed", "cluster")}),
        ("l12", "g[1-2]", "g1", "13%", {("error", "cluster.speed", "cluster")}),
        ("l12", "g[1-3]", "g[1-3]", "7%", set()),
    ],
)
def test_servers_that_all_turn_slow_after_l10_are_one_error(
    machine, level, servers, slowed, size, erring
):
    faults = [slow(slowed, size, level=level)]
    run = simulate(machine, faults, f"suites/{level}", "-k", "as_its_like", servers=servers)
    assert run.findings() == erring


def test_amending_a_healthy_figure_judges_the_stored_speeds_both_ways(machine):
    burnin = Driven(machine)

    def amend(share):
        gates = {name: {"healthy": share * each} for name, each in H100.healthy_figures.items()}
        layer = {"extends": "hgx-h100", "campaign": {"retries": 0}, "gates": gates}
        machine.write("site.yaml", yaml.safe_dump(layer))
        burnin("gates", "amend", *SIGNED)
        return burnin.stages

    burnin.simulate({"g1": {}}, [slow("g1", "15%")], {"campaign": {"retries": 0}})
    machine.blank_plots()
    burnin.run("--up-to=l10", code=1)
    assert amend(0.85) == {"l11": "g1"}
    assert amend(0.99) == {"l10": "g1"}
    assert len(burnin.runs()) == 1 and not burnin.tickets
