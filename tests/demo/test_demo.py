"""`burnin demo`: where it plants its faults, what it refuses, and that its advice works."""

import json
import shlex
from collections import Counter

import pytest
from campaigns import DEMO_SIGNATURES, Driven
from machine import wait_until
from typer.testing import CliRunner

from pytest_burnin.cli.main import app
from pytest_burnin.demo.delivery import (
    LEAST_SERVERS,
    MOST_SERVERS,
    PALLET_FAULT,
    SERVERS_FOR_A_HOLD_BY_ODDS,
    SINGLE_FAULTS,
    plan,
    write_folder,
)
from pytest_burnin.diagnosis.hardware.cohorts import patterns
from pytest_burnin.spec.draft import Draft
from pytest_burnin.spec.errors import SpecError
from pytest_burnin.spec.inventory_reader import read_inventory

SIZES = [*range(LEAST_SERVERS, 50), 100, MOST_SERVERS]


@pytest.mark.parametrize("servers", SIZES)
def test_every_fault_has_a_server_of_its_own_and_the_quorums_can_be_met(servers, tmp_path):
    write_folder(plan(servers, 0), tmp_path)
    rules = Draft("profile.yaml", tmp_path).freeze().campaign
    for seed in range(25):
        delivery = plan(servers, seed)
        places, faults = delivery.places, delivery.faults
        pallet = {host for host, place in places.items() if place.pallet == delivery.bad_pallet}
        assert len(places) == len(set(places.values())) == servers
        assert Counter(faults.get(h) for h in pallet) == {PALLET_FAULT: len(pallet) - 1, None: 1}
        assert sorted(faults[h] for h in faults.keys() - pallet) == sorted(SINGLE_FAULTS)

        at_l12 = [host for host in places if faults.get(host) in (None, "slow_cable")]
        assert len(at_l12) >= rules.cluster_quorum.least_of(servers)
        left = Counter(places[host].rack for host in at_l12)
        for rack, size in Counter(place.rack for place in places.values()).items():
            assert left[rack] >= max(3, rules.rack_quorum.least_of(size))


def test_the_seed_alone_places_the_faults():
    assert plan(32, 7) == plan(32, 7)
    deliveries = [plan(32, seed) for seed in range(40)]
    assert len({tuple(each.faults.items()) for each in deliveries}) == 40
    assert len({each.bad_pallet for each in deliveries}) == 4


@pytest.mark.parametrize("servers", [n for n in SIZES if n >= SERVERS_FOR_A_HOLD_BY_ODDS])
def test_from_the_default_size_on_the_odds_alone_hold_the_pallet(servers):
    delivery = plan(servers, 1)
    assert not delivery.holds_by_count
    attributes = {host: place._asdict() for host, place in delivery.places.items()}
    failed = [host for host, fault in delivery.faults.items() if fault == PALLET_FAULT]
    (found,) = patterns(attributes, {"memory.errors": failed}, {}, other_signatures=25)
    assert (found.basis, found.labels) == ("chance", (("pallet", delivery.bad_pallet),))


def test_the_folder_holds_an_ordinary_inventory_and_is_never_overwritten(tmp_path):
    write_folder(delivery := plan(100, 3), tmp_path)
    with pytest.raises(SpecError):
        write_folder(plan(100, 4), tmp_path)
    assert list(read_inventory(tmp_path / "cluster.yaml").attributes) == list(delivery.places)
    planted = json.loads((tmp_path / "planted.json").read_text())
    assert planted == {"servers": delivery.faults, "pallet": delivery.bad_pallet}


@pytest.mark.parametrize(
    ("option", "said"),
    [
        (f"--servers={LEAST_SERVERS - 1}", f"at least {LEAST_SERVERS}"),
        (f"--servers={MOST_SERVERS + 1}", "at most"),
        ("--seed=-1", "negative"),
        ("--out=used", "never overwritten"),
        ("--out=used/mine", "not a folder"),
    ],
)
def test_bad_input_leaves_nothing_behind(tmp_path, monkeypatch, option, said):
    monkeypatch.chdir(tmp_path)
    (mine := tmp_path / "used/mine").parent.mkdir()
    mine.write_text("mine")
    refused = CliRunner().invoke(app, ["demo", option], catch_exceptions=False)
    assert (refused.exit_code, said in refused.output) == (4, True)
    assert sorted(tmp_path.rglob("*")) == [mine.parent, mine]


def test_an_interrupted_demo_says_its_seed_and_how_to_go_on(machine):
    process = Driven(machine).start("demo", f"--servers={LEAST_SERVERS}")
    wait_until(lambda: list(machine.path.glob("burnin-demo-*/ledger-runs/*/*")), 120)
    process.terminate()  # not SIGINT, which a background job ignores
    outcome = machine.finish(process)
    (folder,) = machine.path.glob("burnin-demo-*")
    seed = read_inventory(folder / "cluster.yaml").simulation.seed
    assert outcome.code == 2
    assert f"Seed {seed}." in outcome.text
    assert f"burnin run {folder.name}/cluster.yaml --ledger" in outcome.text


@pytest.mark.long
def test_it_finds_what_was_planted_and_its_commands_reach_hand_over(machine):
    driven, folder = Driven(machine), machine.path / "my demo"
    driven.path = folder / "ledger.db"
    # `burnin run` would refuse this, so the demo gets through only by ignoring it.
    machine.env.update(BURNIN_PAGE_CONFIG="missing.yaml", BURNIN_LEDGER="real.db")
    text = driven("demo", f"--servers={LEAST_SERVERS}", "--seed=5", "--out=my demo")
    planted, campaign = json.loads((folder / "planted.json").read_text()), driven.campaign

    assert sorted(ticket.host for ticket in campaign.open_tickets) == sorted(planted["servers"])
    for ticket in campaign.open_tickets:
        fault, server = planted["servers"][ticket.host], campaign.servers[ticket.host]
        assert DEMO_SIGNATURES[fault] in ticket.signatures
        assert server.parked_by if fault == "slow_cable" else server.stage == "repair"
    assert [(h.attribute, h.value) for h in campaign.open_holds] == [("pallet", planted["pallet"])]
    assert campaign.length == "full"
    assert "Hand-over is refused" in text
    assert "burnin serve --ledger 'my demo/ledger.db'" in text
    assert any((folder / "report/allure-results").iterdir())
    assert any((folder / "ledger-tickets/allure-results").iterdir())

    assert "env -u BURNIN_PAGE_CONFIG burnin run" in text
    del machine.env["BURNIN_PAGE_CONFIG"]
    for line in text.partition("To take it to hand-over")[2].splitlines()[1:]:
        words = shlex.split(line)
        driven(*words[words.index("burnin") + 1 :])
    assert (folder / "handover/acceptance.html").exists()
    assert not list(machine.path.glob("real*"))
