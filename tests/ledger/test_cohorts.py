"""The pallet question: when failures that cluster open a hold, and when they do not."""

import itertools
from fractions import Fraction
from math import comb

import on_paper
import pytest
from on_paper import WHO, take_l10

from pytest_burnin.campaign import decisions
from pytest_burnin.campaign.handover_blockers import obstacles
from pytest_burnin.diagnosis.hardware.cohorts import ALPHA, chance_of, patterns
from pytest_burnin.ledger.holds import suspects_of
from pytest_burnin.reports.campaign_text import to_watch

ECC = "ecc.uncorrected"


def delivery(count, **sizes):
    """Each attribute's value changes after so many servers."""
    return {
        f"n{n}": {name: f"{name[0].upper()}{n // size}" for name, size in sizes.items()}
        for n in range(count)
    }


def named(*numbers):
    return [f"n{number}" for number in numbers]


def found(servers, failed, **hold_at):
    failed = failed if isinstance(failed, dict) else {ECC: failed}
    return [(each.basis, *each.labels[0]) for each in patterns(servers, failed, hold_at)]


FLEET = delivery(512, pallet=32, rack=8)
FIVE_ON_P1 = named(32, 33, 40, 48, 56)


@pytest.mark.parametrize(
    ("table", "known"),
    [
        ((4, 4, 4, 8), 1 / 70),  # the lady tasting tea, with every cup right
        ((3, 4, 4, 8), 17 / 70),  # and with one wrong
        ((0, 5, 3, 20), 1),
        ((5, 20, 5, 20), 1),
        ((4, 3, 5, 20), 0),
    ],
)
def test_fishers_test_gives_the_known_values(table, known):
    assert chance_of(*table) == pytest.approx(known, rel=1e-9)


def test_fishers_test_agrees_with_exact_arithmetic():
    small = ((i, s, f, 9) for i, s, f in itertools.product(range(10), repeat=3))
    large = [(5, 32, 5, 512), (10, 32, 20, 512), (30, 32, 230, 10_000), (2, 5000, 200, 10_000)]
    for inside, size, failed, servers in (*small, *large, (110, 5000, 200, 10_000)):
        counts = range(inside, min(size, failed) + 1)
        ways = sum(comb(size, k) * comb(servers - size, failed - k) for k in counts)
        exact = float(Fraction(ways, comb(servers, failed)))
        assert chance_of(inside, size, failed, servers) == pytest.approx(exact, rel=1e-8, abs=0)


def test_a_cluster_is_explained_with_its_numbers():
    [pattern] = patterns(FLEET, {ECC: [*FIVE_ON_P1, "n400"]}, {})
    assert (pattern.basis, pattern.failed) == ("chance", tuple(FIVE_ON_P1))
    assert pattern.sentence.startswith(
        "5 of the 32 servers with pallet P1 failed with ecc.uncorrected, against 1 of the other "
        "480. Chance alone does that with p = 4e-06"
    )


def test_the_threshold_is_shared_among_signatures_and_cohorts():
    [alone] = patterns(FLEET, {ECC: FIVE_ON_P1}, {})
    [one_of_two] = patterns(FLEET, {ECC: FIVE_ON_P1, "xid.79": ["n0"]}, {})
    assert alone.threshold == ALPHA / (16 + 64) == 2 * one_of_two.threshold
    assert patterns(FLEET, {ECC: FIVE_ON_P1}, {}, other_signatures=1) == [one_of_two]
    three = named(32, 40, 48)  # p is 0.00022
    few = {host: {"pallet": "P1" if its["pallet"] == "P1" else "P0"} for host, its in FLEET.items()}
    assert found(few, three) == [("chance", "pallet", "P1")]
    assert found(FLEET, three) == [("watch", "pallet", "P1")]


def test_what_all_share_or_one_has_alone_is_no_comparison():
    more = {h: {**its, "serial": h, "site": "here", "note": ""} for h, its in FLEET.items()}
    assert patterns(more, {ECC: FIVE_ON_P1}, {}) == patterns(FLEET, {ECC: FIVE_ON_P1}, {})


def test_one_fault_in_every_number_type_is_one_signature():
    types = ("bf16", "fp8", "fp32", "fp64", "int8")
    failed = {f"compute.tflops.{t}": [host] for t, host in zip(types, FIVE_ON_P1, strict=True)}
    [pattern] = patterns(FLEET, failed, {})
    assert (pattern.basis, pattern.signature) == ("chance", "compute.tflops.*")


def test_unlike_failures_or_scattered_ones_are_no_pattern():
    assert not found(FLEET, {f"xid.{n}": [host] for n, host in enumerate(FIVE_ON_P1)})
    assert not found(FLEET, named(*range(0, 512, 50)))
    assert not found(FLEET, named(1, *range(0, 512, 50)))  # two in some rack is to be expected
    assert not found(FLEET, list(FLEET))


def test_the_racks_within_a_bad_pallet_add_nothing_and_a_second_pallet_does():
    assert found(FLEET, named(*range(32, 62))) == [("chance", "pallet", "P1")]
    both = named(*range(32, 62), *range(320, 350, 5))
    assert found(FLEET, both) == [("chance", "pallet", "P1"), ("chance", "pallet", "P10")]


def test_a_pallet_is_preferred_to_one_of_its_racks_unless_the_rack_is_far_likelier():
    assert found(FLEET, named(32, 33, 34, 35, 60)) == [("chance", "pallet", "P1")]
    assert found(FLEET, named(*range(32, 40), 60)) == [("chance", "rack", "R4")]


def test_attributes_that_cannot_be_told_apart_are_named_together():
    [pattern] = patterns(delivery(512, rack=32, pallet=32), {ECC: FIVE_ON_P1}, {})
    assert pattern.labels == (("pallet", "P1"), ("rack", "R1"))
    assert pattern.sentence.endswith("have rack R1, so the cause cannot be told apart.")


def test_an_odd_version_is_not_found_to_cluster_in_itself():
    assert not found(FLEET, {"firmware.mismatch.vbios": FIVE_ON_P1})


def test_a_counting_rule_holds_what_chance_could_explain():
    small, failed = delivery(12, pallet=4), named(4, 5, 0)
    assert found(small, failed, pallet=2) == [("count", "pallet", "P1")]
    assert not found(small, failed, pallet=3)
    assert found(delivery(4, pallet=4), named(0, 1), pallet=2) == [("count", "pallet", "P0")]
    assert found(delivery(3, pallet=1), named(2), pallet=1) == [("count", "pallet", "P2")]


# In a ledger.

HALL = delivery(128, pallet=16, rack=4)
BAD = named(16, 20, 24, 28, 29)


@pytest.fixture
def begin(tmp_path):
    def begin(servers=HALL, **rules):
        profile = on_paper.profile_with({"health": {"level": "l10", "min": 1}}, **rules)
        return on_paper.begin(tmp_path / "ledger.db", profile, servers)

    return begin


def held(ledger):
    return [(hold.attribute, hold.value) for hold in ledger.campaign.open_holds]


def vbios(version, hosts=HALL):
    return lambda host: {"GPU module 1 vbios": version if host in hosts else "1.0"}


def repair(ledger, hosts):
    decisions.mark_done(ledger, hosts, "reseat", **WHO, server_opened=False)


def test_servers_are_counted_and_not_gpus(begin):
    ledger = begin()
    take_l10(ledger, HALL, named(16, 20), gpus=8)
    assert len(ledger.campaign.open_tickets) == 16
    assert not held(ledger)


def test_a_hold_blocks_hand_over_until_it_is_released_and_its_suspects_repeat(begin):
    ledger = begin()
    take_l10(ledger, HALL, BAD)
    campaign, hold = ledger.campaign, ledger.campaign.holds[1]
    assert held(ledger) == [("pallet", "P1")]
    assert (hold.signature, hold.checks) == (ECC, ["suites/l10/test_load.py"])
    suspects = [server.host for server in suspects_of(campaign, hold)]
    assert sorted([*suspects, *BAD]) == named(*range(16, 32))
    take_l10(ledger, suspects, ["n17"], purpose="hold", hold=1)
    assert not suspects_of(campaign, hold)
    assert hold.cleared == set(suspects) - {"n17"}
    assert hold.explanation.startswith("6 of the 16 servers")
    assert obstacles(campaign)[0].startswith("Hold 1 is open")
    decisions.release(ledger, "pallet=P1", **WHO)
    assert "Hold" not in " ".join(obstacles(campaign))


def test_a_released_hold_opens_again_only_for_a_new_failure(begin):
    ledger = begin()
    take_l10(ledger, HALL, BAD)
    decisions.release(ledger, "1", **WHO)
    repair(ledger, BAD)
    take_l10(ledger, BAD, BAD[:1])
    take_l10(ledger, ["n100"], ["n100"], purpose="again")
    assert not held(ledger) and not to_watch(ledger.campaign)
    take_l10(ledger, ["n17"], ["n17"], purpose="again")
    assert held(ledger) == [("pallet", "P1")]


def test_repaired_failures_still_count_and_void_ones_do_not(begin):
    ledger = begin()
    take_l10(ledger, [host for host in HALL if host not in BAD[2:]], BAD[:2])
    decisions.void(ledger, BAD[:2], None, [], **WHO)
    take_l10(ledger, BAD[:4], BAD[2:4])
    assert not held(ledger)
    repair(ledger, BAD[2:4])
    take_l10(ledger, BAD, [*BAD[:2], BAD[4]])
    assert ledger.campaign.holds[1].failed == BAD


def test_servers_that_have_no_verdict_are_not_counted_as_sound(begin):
    ledger = begin()
    take_l10(ledger, named(*range(16, 32)), BAD)
    assert not held(ledger)
    take_l10(ledger, named(*range(32, 128)))
    assert held(ledger) == [("pallet", "P1")]


def test_a_hold_stops_naming_a_rack_once_that_can_be_told_apart(begin):
    ledger, rack = begin(), named(16, 17, 18, 19)
    take_l10(ledger, [*rack, *named(*range(32, 128))], rack)
    assert ledger.campaign.holds[1].labels == [("pallet", "P1"), ("rack", "R4")]
    take_l10(ledger, named(*range(20, 32)), named(*range(20, 30)))
    assert [hold.labels for hold in ledger.campaign.holds.values()] == [[("pallet", "P1")]]


def test_a_small_delivery_gives_one_to_watch(begin):
    ledger = begin(small := delivery(12, pallet=4))
    take_l10(ledger, small, named(4, 5, 6))
    [sentence] = to_watch(ledger.campaign)
    assert sentence.startswith("3 of the 4 servers with pallet P1") and "p = 0.018" in sentence
    assert not held(ledger)


def test_the_profiles_counting_rule_opens_a_hold(begin):
    ledger = begin(small := delivery(12, pallet=4), hold_at={"pallet": 3})
    take_l10(ledger, small, named(4, 5, 6))
    assert held(ledger) == [("pallet", "P1")]
    assert "campaign.hold_at" in ledger.campaign.holds[1].explanation


SCATTERED = named(*range(3, 128, 16))


def test_firmware_that_was_read_from_the_hardware_makes_a_cohort(begin):
    ledger, odd = begin(), [*SCATTERED, "n0", "n64"]
    take_l10(ledger, HALL, SCATTERED, makeup=vbios("0.9", odd))
    assert held(ledger) == [("vbios", "0.9")]
    suspects = suspects_of(ledger.campaign, ledger.campaign.holds[1])
    assert [server.host for server in suspects] == ["n0", "n64"]


def test_an_update_of_the_rest_does_not_put_the_old_firmware_under_suspicion(begin):
    ledger = begin()
    take_l10(ledger, HALL, SCATTERED, makeup=vbios("1.0"))
    take_l10(ledger, [h for h in HALL if h not in SCATTERED], makeup=vbios("2.0"), purpose="again")
    assert not held(ledger) and not to_watch(ledger.campaign)


@pytest.mark.parametrize("updated", [HALL, named(*range(3, 128, 8))])
def test_failures_after_an_update_are_put_down_to_the_new_firmware(begin, updated):
    ledger = begin()
    take_l10(ledger, HALL, makeup=vbios("1.0"))
    failing = named(*range(3, 128, 8))
    take_l10(ledger, updated, failing, makeup=vbios("2.0"), purpose="again")
    assert held(ledger) == [("vbios", "2.0")]
    assert sorted(ledger.campaign.holds[1].failed) == sorted(failing)


def test_new_boards_that_fail_as_often_as_the_old_open_no_hold(begin):
    ledger, quarter = begin(), named(*range(0, 128, 4))
    take_l10(ledger, HALL, quarter, makeup=vbios("1.0"))
    repair(ledger, quarter)
    take_l10(ledger, quarter, quarter[::4], makeup=vbios("2.0"))
    assert not held(ledger)
