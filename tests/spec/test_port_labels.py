"""A cabling sheet that gives switches' ports by their labels, and what Excel makes of those."""

import os
from datetime import datetime
from pathlib import Path

import openpyxl
import pytest
from ibsim import Fabric

from pytest_burnin.checks.network.cabling import cable_results, compare
from pytest_burnin.checks.network.ib_links import Wires
from pytest_burnin.formats import ibnetdiscover
from pytest_burnin.formats.lldp import Neighbour
from pytest_burnin.spec.cabling import Cable, Plug, port_numbers, read_cabling
from pytest_burnin.spec.errors import SpecError

TYPED = ["1/1/2", "1/2/1", "1/5/2", "1/17/1"]


def sheet(*rows):
    return [Cable("row", Plug(*row.split()[:2]), Plug(*row.split()[2:])) for row in rows]


def read(path, ports):
    rows = [["host", "nic", "switch", "switch port"]]
    rows += [[f"n{n}", "mlx5_0", "leaf1", port] for n, port in enumerate(ports)]
    if path.suffix == ".csv":
        path.write_text("".join(",".join(row) + "\n" for row in rows))
    else:
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    return [cable.b.key.port for cable in read_cabling(path)]


@pytest.mark.parametrize(
    ("ports", "numbers"),
    [
        (65, {"1/1/1": 1, "1/17/1": 33, "IB1/32/2": 64, "ib 1/05/2": 10, "17/2": 34, "sw9p1": 17}),
        (129, {"1/1/1": 1, "1/1/2": 3, "1/17/1/1": 65, "1/17/1/2": 66, "sw32p2s2": 128}),
        (41, {"1/17": 17, "IB1/40": 40}),
        (81, {"1/17": 33, "1/17/1": 33, "1/17/2": 34}),
        (65, {"1/33/1": None, "1/1/1": None}),
        (65, {"1/17": None, "1/1": None}),
        (129, {"17/1/2": None, "1/1/2": None}),
        (145, {"1/17/1": None}),
    ],
)
def test_a_label_is_numbered_by_the_kind_of_switch(ports, numbers):
    keys = {Plug("leaf1", label).key.port: number for label, number in numbers.items()}
    found = port_numbers([*keys, "7"], ports)
    assert found == {key: number for key, number in keys.items() if number}


def test_labels_against_a_fabric(need, tmp_path):
    cables = [("n1 mlx5_0", 1, "leaf1", 33), ("n2 mlx5_0", 1, "leaf1", 35), ("leaf1", 63, "top", 2)]
    with Fabric(tmp_path / "fabric", need, cables) as fabric:
        found = ibnetdiscover.parse(fabric.run("ibnetdiscover").stdout)
    planned = sheet(
        "n1 mlx5_0 leaf1 1/17/1",
        "n2 mlx5_0 leaf1 1/17/2",
        "leaf1 1/32/1 top 1/1/2",
        "leaf1 1/31/1 top 1/1/1",
    )
    checked = compare(planned, found).cables
    assert [each.status for each in checked] == ["as_planned", "elsewhere", "as_planned", "missing"]
    assert "n2 port mlx5_0 leads to leaf1 port 35 (1/18/1)" in checked[1].finding.message
    wires = Wires(found, {})
    claims, unlisted = cable_results(planned, {}, (), wires, {})
    assert (claims[2].link, unlisted) == (wires.name(wires.between_switches[0]), 0)


def test_labels_against_a_real_ndr_fabric():
    if not (folder := os.environ.get("BURNIN_CORPUS")):
        pytest.skip("BURNIN_CORPUS names no folder of real tool output")
    found = ibnetdiscover.parse(Path(folder, "ibnetdiscover/ndr-excerpt.txt").read_text())
    planned = sheet("node018 mlx5_5 IBLEAF-001 1/9/1", "node003 mlx5_5 IBLEAF-001 1/1/2")
    assert [each.status for each in compare(planned, found).cables] == ["as_planned"] * 2


def test_an_ethernet_label_needs_no_prefix():
    seen = {"n1": [Neighbour(f"eth{n}", "tor1", f"Ethernet1/17/{n}") for n in (1, 2)]}
    checked = compare(sheet("n1 eth1 tor1 1/17/1", "n1 eth2 tor1 1/17/3"), lldp=seen).cables
    assert [each.status for each in checked] == ["as_planned", "elsewhere"]


@pytest.mark.parametrize(
    "saved",
    [
        ["1/1/2002", "1/2/2001", "1/5/2002", "1/17/2001"],
        ["01/01/02", "01/02/01", "01/05/02", "01/17/01"],
        ["01.01.2002", "01.02.2001", "01.05.2002", "1/17/1"],  # typed where the day comes first
        ["01/01/2002", "02/01/2001", "05/01/2002", "17/01/2001"],  # only saved there
        ["2001/1/2", "2001/2/1", "2001/5/2", "1/17/1"],
        ["37257", "36893", "37261", "36908"],  # formatted as text too late
        [datetime(2002, 1, 1), datetime(2001, 1, 2), datetime(2002, 1, 5), datetime(2001, 1, 17)],
        [datetime(2002, 1, 1), datetime(2001, 2, 1), datetime(2002, 5, 1), "1/17/1"],
    ],
)
def test_labels_that_became_dates_are_read_as_they_were_typed(tmp_path, saved):
    assert read(tmp_path / "cables.xlsx", saved) == TYPED
    assert read(tmp_path / "cables.csv", map(str, saved)) == TYPED


@pytest.mark.parametrize(
    "saved",
    [["2001-01-02"], ["2026-01-17"], ["46039"], ["17-Jan"], ["2001-01-17", "2002-05-01"]],
    ids=["1/2/1 or 1/1/2", "1/17", "the same as text", "17/1 or 1/17", "two orders"],
)
def test_a_date_that_tells_no_one_label_is_refused(tmp_path, saved):
    with pytest.raises(SpecError, match=rf"csv:{len(saved) + 1}: .* has become a date"):
        read(tmp_path / "cables.csv", saved)
