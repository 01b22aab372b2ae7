"""A GPU's link and copies are judged against what its path to the processor is built for."""

import itertools
from types import SimpleNamespace

import pytest

from pytest_burnin.checks.pcie.bandwidth import HostCopies
from pytest_burnin.diagnosis.telemetry.load_telemetry import Telemetry
from pytest_burnin.diagnosis.telemetry.series import Summary
from pytest_burnin.gates.gate import Gate
from pytest_burnin.gates.p2p_matrix import peer_groups
from pytest_burnin.probes import host
from pytest_burnin.results.faults import Fault
from pytest_burnin.spec.draft import Draft
from pytest_burnin.targets.gpus import Gpu, LoadResults, PerGpu

GEN5, GEN4, GEN4_X8 = ("32.0 GT/s PCIe", 16), ("16.0 GT/s PCIe", 16), ("16.0 GT/s PCIe", 8)
GEN5_X8 = ("32.0 GT/s PCIe", 8)
MADE_UP, UNKNOWN = ("2.5 GT/s PCIe", 1), ("Unknown", 255)


def card(built, speed, width=16, generation=5, uplink=None, c2c=False, vm=False):
    """`built` goes from the root port down to the GPU. `uplink` is what a switch trained to."""
    return SimpleNamespace(**locals())


@pytest.fixture
def judge(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "ROOT", tmp_path)
    (tmp_path / "sys/bus/pci/devices").mkdir(parents=True)

    def fit(index, card):
        folder = tmp_path / f"sys/devices/pci0000:{index}0"
        for depth, end in enumerate(card.built):
            (folder := folder / f"0000:{index}{depth}:00.0").mkdir(parents=True)
            trained = card.uplink if depth < 2 and card.uplink else end
            for kind, (speed, width) in {"max": end, "current": trained}.items():
                (folder / f"{kind}_link_speed").write_text(f"{speed}\n")
                (folder / f"{kind}_link_width").write_text(f"{width}\n")
        (tmp_path / "sys/bus/pci/devices" / folder.name).symlink_to(folder)
        path = host.pcie_path(folder.name)
        place = {"numa_node": 0, "cpus": [0], "pcie_path": path, "c2c": card.c2c}
        place["passed_through"] = card.vm
        return {"kind": "gpu", "index": index, "uuid": str(index), **place}

    def watched(card):
        summary = Summary()
        summary.add(
            {"pcie_width": card.width, "pcie_generation": card.generation}, "host copies", 1
        )
        return Telemetry(summary, {}, {})

    def judge(name, *cards):
        profile = Draft(name, tmp_path).freeze()
        identities = {str(n): fit(n, each) for n, each in enumerate(cards)}
        access = SimpleNamespace(
            connection=SimpleNamespace(host="n1"),
            watch=SimpleNamespace(gpus=identities),
            device=profile.device.model_copy(update={"count": len(cards)}),
        )
        each = PerGpu((Gpu(access, i), c) for i, c in zip(identities.values(), cards, strict=True))
        results = LoadResults()
        results.update(each.map(lambda card: {"host_to_gpu": {"speed": card.speed}}))
        results.telemetry = each.map(watched)
        copies, found = HostCopies(SimpleNamespace(access=access), results), set()
        for key in ("width", "generation", "host_to_gpu"):
            gate = Gate(f"pcie.{key}", profile.gates[f"pcie.{key}"], "n1", lambda _: None)
            read = copies.speed if "_" in key else copies.link
            try:
                gate.check(read(key, gate.limit.min, gate.note))
            except Fault as fault:
                found |= {(f.severity, key, f.parts[0].within or "n1") for f in fault.findings}
                judge.said = str(fault)
        return found

    return judge


SWITCHED = [GEN5, GEN5, GEN5, GEN5]
SOUND = card(SWITCHED, 55)
NARROW_UPLINK = [GEN4_X8, GEN5, GEN5, GEN5]


@pytest.mark.parametrize(
    ("profile", "cards"),
    [
        ("h100-sxm", [card(NARROW_UPLINK, 14)] * 2),
        ("h100-sxm", [SOUND, SOUND, card([GEN4, GEN5], 26, generation=4)]),
        ("l40s", [card([GEN4_X8, GEN4], 13, width=8, generation=4)]),
        ("l40s", [card([GEN5_X8, GEN4], 13, width=8, generation=4)] * 2),
        ("hgx-h100", [card(NARROW_UPLINK, 14)] * 8),
        ("generic-gpu", [card([GEN5, GEN4_X8], 13, width=8, generation=4)]),
        (
            "generic-gpu",
            [card([("16.0 GT/s PCIe", 1), GEN5], 400, width=1, generation=4, c2c=True)],
        ),
    ],
)
def test_a_path_that_is_built_narrow_passes(judge, profile, cards):
    assert judge(profile, *cards) == set()


@pytest.mark.parametrize(
    "built", [SWITCHED, [MADE_UP, GEN5], [UNKNOWN, GEN5], [GEN5], [GEN5, GEN5_X8]]
)
def test_a_bad_riser_fails_whatever_a_hypervisor_or_the_gpu_itself_says(judge, built):
    assert judge("h100-sxm", SOUND, card(built, 27, width=8)) == {
        ("fail", "width", "GPU 1"),
        ("fail", "host_to_gpu", "GPU 1"),
    }


def test_a_virtual_machines_ports_excuse_no_link_that_trained_down_to_them(judge):
    cards = card([GEN4, GEN5], 55, vm=True), card([GEN4, GEN5], 26, generation=4, vm=True)
    assert judge("h100-sxm", *cards) == {
        ("fail", "generation", "GPU 1"),
        ("fail", "host_to_gpu", "GPU 1"),
    }


def test_one_narrow_port_on_a_board_is_no_pass_and_condemns_no_gpu(judge):
    odd = card([GEN5, GEN5, GEN5_X8, GEN5], 27, width=8)
    assert judge("hgx-h100", *[SOUND] * 7, odd) == {
        ("error", "width", "GPU 7"),
        ("error", "host_to_gpu", "GPU 7"),
    }
    assert "built for Gen5 x8, which is less than for other GPUs" in judge.said


def test_a_narrow_path_has_a_floor_of_its_own(judge):
    cards = [card(NARROW_UPLINK, speed) for speed in (14, 7)]
    assert judge("h100-sxm", *cards) == {("fail", "host_to_gpu", "GPU 1")}
    assert "gate is at least 10.5" in judge.said


def test_an_uplink_that_trained_low_excuses_nothing_and_is_named(judge):
    cards = SOUND, card(SWITCHED, 14, uplink=GEN4_X8)
    assert judge("h100-sxm", *cards) == {("fail", "host_to_gpu", "GPU 1")}
    assert "switch 0000:11:00.0 above it has trained its uplink to Gen4 x8" in judge.said


def test_gpus_that_all_miss_alike_blame_none(judge):
    cards = [card(SWITCHED, speed, generation=4) for speed in (26, 25, 26)]
    assert judge("h100-sxm", *cards) == {
        ("error", "generation", "n1"),
        ("error", "host_to_gpu", "n1"),
    }


@pytest.mark.parametrize(("built", "blame"), [([GEN4], "n1"), ([GEN4, GEN4], "GPU 0")])
def test_a_lone_narrow_card_fails_only_in_a_slot_that_is_seen_to_be_wider(judge, built, blame):
    assert judge("l40s", card(built, 13, width=8, generation=4)) == {
        ("error" if blame == "n1" else "fail", "width", blame),
        ("error", "host_to_gpu", "n1"),
    }


def test_a_graces_pcie_link_does_not_lower_the_floor_of_its_c2c_copies(judge):
    cards = [card([GEN5, GEN5], speed, c2c=True) for speed in (200, 50)]
    assert judge("gb200", *cards) == {("error", "host_to_gpu", "GPU 1")}


@pytest.mark.parametrize("count", range(2, 21))
def test_groups_hold_every_pair_and_give_no_gpu_more_than_eight_peers(count):
    groups = peer_groups(range(count), has_fabric=False)
    covered = {pair for group in groups for pair in itertools.combinations(group, 2)}
    assert covered == set(itertools.combinations(range(count), 2))
    assert max(map(len, groups)) <= 9
