"""What is read from ports, fabrics and cabling sheets, and what the rules make of it."""

import json
import os
import re
import socket
import subprocess
from collections import Counter
from pathlib import Path

import openpyxl
import psutil
import pytest
from ibsim import Fabric, fat_tree
from machine import wait_until

from pytest_burnin.checks.network.cabling import compare
from pytest_burnin.checks.network.link_result import LinkResult
from pytest_burnin.checks.network.rails import excusing
from pytest_burnin.diagnosis.hardware import topology as rules
from pytest_burnin.diagnosis.hardware.port_counters import bytes_carried, port_findings
from pytest_burnin.formats import ibnetdiscover, iperf3, lldp, perfquery
from pytest_burnin.probes import host
from pytest_burnin.probes.ports import nearest_gpu, ports, rdma_readiness
from pytest_burnin.results.faults import Finding
from pytest_burnin.spec.cabling import Cable, Plug, read_cabling
from pytest_burnin.spec.errors import SpecError

CLEAN = {
    **dict.fromkeys(("link_downed", "link_error_recovery", "symbol_error", "port_rcv_errors"), 0),
    **dict.fromkeys(("local_link_integrity_errors", "excessive_buffer_overrun_errors"), 0),
    **dict.fromkeys(("port_xmit_data", "port_rcv_data", "port_xmit_wait"), 1000),
}


@pytest.fixture
def corpus():
    if not (folder := os.environ.get("BURNIN_CORPUS")):
        pytest.skip("BURNIN_CORPUS names no folder of real tool output")
    entries = json.loads(Path(folder, "expected.json").read_text())
    return lambda name: (Path(folder, name), entries[name]["expect"])


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "ROOT", tmp_path)
    return tmp_path


@pytest.fixture
def fabric(tmp_path, need):
    with Fabric(tmp_path / "fabric", need) as fabric:
        yield fabric


def plant(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


def discover(fabric):
    return ibnetdiscover.parse(fabric.run("ibnetdiscover").stdout)


def said(findings):
    findings = findings.values() if isinstance(findings, dict) else findings
    return sorted(f"{finding.severity} {finding.signature}" for finding in findings)


def sheet(*rows):
    return [
        Cable(f"row {n}", Plug(*r.split()[:2]), Plug(*r.split()[2:])) for n, r in enumerate(rows)
    ]


def test_a_real_excerpt_gives_its_expected_values_and_is_not_taken_for_whole(corpus):
    path, expect = corpus("ibnetdiscover/ndr-excerpt.txt")
    found = ibnetdiscover.parse(path.read_text())
    records = Counter(node.kind for node in found.nodes.values() if node.ports)
    lines = Counter(
        f"{link.width}x{link.speed}"
        for link in found.links
        for end in (link.a, link.b)
        if found.nodes[end.guid].ports
    )
    assert expect == {
        "switch_records": records["switch"],
        "ca_records": records["adapter"] + records["aggregation"],
        "port_lines_by_link_type": lines,
    }
    assert said(rules.incomplete(found)) == ["error fabric.incomplete"]
    (short,) = rules.uneven_uplinks(found).values()
    assert short.severity == "error"
    assert "IBLEAF-039" in str(short.parts[0])
    assert "14 uplinks where like leaves have 16" in short.message


def test_a_real_sysfs_gives_its_expected_values(corpus, root):
    path, expect = corpus("sys-class-infiniband/h100-open")
    (root / "sys/class").mkdir(parents=True)
    (root / "sys/class/infiniband").symlink_to(path.resolve())
    found = ports()
    for name, state in expect["state"].items():
        port = found[name]
        assert port["up"] and port["state"].startswith(state.split()[1])
        assert port["rate_gbit"] == float(expect["rate"][name].split()[0])
        assert port["counters"]["link_downed"] == expect["link_downed"][name]
    full = found["mlx5_1"]["counters"]
    assert said(port_findings("p", "infiniband", full, full, 60)) == [
        "error port.counter_saturated"
    ]


def test_rdma_ports_and_their_nearest_gpus(root):
    def on_bus(*path):
        folder = root.joinpath("sys/devices", *path)
        plant(folder, {"numa_node": 0})
        (root / "sys/bus/pci/devices").mkdir(parents=True, exist_ok=True)
        (root / "sys/bus/pci/devices" / path[-1]).symlink_to(folder)
        return folder

    device = root / "sys/class/infiniband/mlx5_0"
    plant(device, {"fw_ver": "28.1", "node_guid": "0002:c903:00aa:0000"})
    (device / "device").symlink_to(on_bus("pci0000:10", "0000:10:01.0", "0000:19:00.0"))
    link = {"phys_state": "5: LinkUp", "rate": "200 Gb/sec (2X NDR)"}
    local = "fe80:0000:0000:0000:0002:c903:00aa:0001"
    first = {"state": "2: INIT", "link_layer": "InfiniBand", "lid": "0xffff", "gids/0": local}
    plant(device / "ports/1", link | first | {"counters/symbol_error": "N/A (no PMA)"})
    second = {"state": "4: ACTIVE", "link_layer": "Ethernet", "gid_attrs/ndevs/3": "rail0"}
    for at, gid in enumerate([local] * 2 + ["0000:0000:0000:0000:0000:ffff:0a00:0007"] * 2):
        second[f"gids/{at}"] = gid
        second[f"gid_attrs/types/{at}"] = "RoCE v2" if at % 2 else "IB/RoCE v1"
    plant(device / "ports/2", link | second)
    plant(root / "sys/class/net/rail0", {"carrier_changes": 0, "lower_a/carrier_changes": 4})

    found = json.loads(json.dumps(ports()))
    ib, roce = found["mlx5_0"], found["mlx5_0/2"]
    assert len({frozenset(port) for port in found.values()}) == 1
    assert not ib["up"] and "subnet manager" in ib["state"]
    assert (ib["port_guid"], ib["lid"], ib["rate_gbit"]) == ("0x0002c90300aa0001", None, 200)
    assert ib["counters"] == {"symbol_error": None}
    assert (roce["kind"], roce["gid_index"], roce["address"]) == ("roce", 3, "10.0.0.7")
    assert roce["counters"]["carrier_changes"] == 4

    on_bus("pci0000:10", "0000:10:01.0", "0000:1f:00.0")
    on_bus("pci0000:10", "0000:10:02.0", "0000:1a:00.0")
    gpus = [
        {"uuid": "other socket", "pci": "0000:90:00.0", "numa_node": 1},
        {"uuid": "same socket", "pci": "0000:40:00.0", "numa_node": 0},
        {"uuid": "same root", "pci": "0000:1a:00.0", "numa_node": 0},
        {"uuid": "same switch", "pci": "0000:1f:00.0", "numa_node": 0},
    ]
    nearest = [nearest_gpu(ib, gpus[:count]) for count in (1, 2, 3, 4)]
    assert nearest == [None, "same socket", "same root", "same switch"]


def test_ethernet_comes_from_the_kernel_whatever_the_root(root):
    found = ports()
    assert "lo" not in found and found.keys() <= psutil.net_if_stats().keys()
    for port in found.values():
        assert port["kind"] == "ethernet" and port["counters"]["rx_bytes"] is not None


@pytest.mark.parametrize(
    ("kernel", "driver", "plausible"),
    [("5.15.0-9", "Open Kernel", True), ("5.4.0", "Open Kernel", False), ("6.8", "Kernel", False)],
)
def test_gpudirect_readiness(root, kernel, driver, plausible):
    version = f"NVRM version: NVIDIA UNIX {driver} Module"
    plant(root / "proc", {"sys/kernel/osrelease": kernel, "driver/nvidia/version": version})
    assert (rdma_readiness()["dma_buf"], rdma_readiness()["peermem"]) == (plausible, False)
    (root / "sys/module/nvidia_peermem").mkdir(parents=True)
    assert rdma_readiness()["peermem"]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({}, {"port_xmit_wait": 2**32 - 1, "symbol_error": 2}, []),
        ({"link_downed": 7}, {"link_downed": 7}, []),
        ({}, {"symbol_error": 3}, ["fail port.errors"]),
        ({}, {"link_error_recovery": 1}, ["fail port.retrain"]),
        ({"link_downed": 254}, {"link_downed": 255}, ["fail port.flap"]),
        ({"link_downed": 255}, {"link_downed": 255}, ["error port.counter_saturated"]),
        ({"symbol_error": 65534}, {"symbol_error": 65535}, ["error port.counter_saturated"]),
        ({"symbol_error": 9}, {}, ["error port.counter_cleared"]),
        ({}, {"port_rcv_data": 5}, ["error port.counter_cleared"]),
        ({}, {"link_downed": None}, ["error port.counter_unreadable"]),
    ],
)
def test_a_minute_of_counters(before, after, expected):
    assert said(port_findings("p", "infiniband", CLEAN | before, CLEAN | after, 60)) == expected


def test_what_was_not_counted_is_neither_clean_nor_zero():
    assert said(port_findings("p", "ethernet", {}, {}, 60)) == ["error port.counter_unreadable"]
    assert said(port_findings("p", "roce", CLEAN, CLEAN, 60)) == ["error port.counter_unreadable"]
    later = CLEAN | {"port_xmit_data": 1010, "port_rcv_data": 2**32 - 1, "symbol_error": 1}
    assert bytes_carried("infiniband", CLEAN, later) == (40, None)
    assert bytes_carried("ethernet", {"tx_bytes": 1}, {"tx_bytes": 11}) == (10, None)
    assert said(port_findings("p", "infiniband", CLEAN, later, 60, 0)) == ["fail port.errors"]
    untimed = port_findings("p", "infiniband", CLEAN, later, float("nan"))
    assert said(untimed) == ["error port.counter_untimed"]


def test_a_healthy_fabric_then_a_pulled_cable(fabric):
    before = discover(fabric)
    assert before.whole and (len(before.links), len(rules.switch_links(before))) == (7, 4)
    assert not rules.slow_links(before.links) and not rules.uneven_uplinks(before)
    guids = {("renamed", "ib"): fabric.port_guid("n2 mlx5_0"), ("N1.example.com", "mlx5_0"): None}
    found = rules.attachments(before, guids | {("n2", "mlx5_0"): None})
    assert {rail: link.b.description[4:9] for rail, link in found.items()} == {
        ("renamed", "ib"): "leaf2",
        ("N1.example.com", "mlx5_0"): "leaf1",
    }

    fabric.unlink("leaf2", 1)
    after = discover(fabric)
    (lost,) = rules.lost_links(before, after).values()
    assert lost.severity == "fail" and re.search(
        "spine1.* port 2 to .*leaf2.* port 1", " to ".join(map(str, lost.parts))
    )
    (short,) = rules.uneven_uplinks(after).values()
    assert short.severity == "fail" and "leaf2" in str(short.parts[0])

    fabric.unlink("leaf2", 2)
    cut_off = rules.lost_links(before, discover(fabric))
    assert said(cut_off) == ["error link.unseen", "fail link.lost", "fail link.lost"]


def test_narrow_and_slow_links(tmp_path, need):
    cables = fat_tree()
    cables[0] += ("1xHDR",)
    cables[1] += ("4xEDR",)
    with Fabric(tmp_path, need, cables) as fabric:
        links = rules.switch_links(discover(fabric))
    found = {link.gbit: finding.signature for link, finding in rules.slow_links(links).items()}
    assert found == {50: "link.narrow", 100: "link.slow"}
    assert len(rules.slow_links(links, 400)) == 4


def test_a_listing_that_is_cut_anywhere_is_not_whole(fabric):
    text = fabric.run("ibnetdiscover").stdout.strip()
    assert not any(ibnetdiscover.parse(text[:end]).whole for end in range(0, len(text) - 4, 13))
    assert not ibnetdiscover.parse(f"ibwarn: [1] mad_rpc: _do_madrpc failed\n{text}").whole
    odd = 'rack "7" # lid 9 4xSDR [1]'
    text = text.replace("n2 mlx5_0", odd).replace("4xHDR", "2xNDR").replace("\n", "\r\n")
    found = ibnetdiscover.parse(text)
    assert found.whole and {link.gbit for link in found.links} == {200}
    assert odd in {link.a.description for link in found.links}
    unknown = ibnetdiscover.parse(text.replace("2xNDR", "4x???", 1))
    assert said(rules.slow_links(unknown.links)) == ["error link.rate_unknown"]


def test_a_rising_error_counter_through_the_wrappers(fabric, tmp_path):
    fabric.write_wrappers(tmp_path / "bin")
    lid = fabric.lid("leaf2")

    def query(*options):
        command = [tmp_path / "bin/perfquery", *options, str(lid)]
        return subprocess.check_output(command, env={}, text=True, timeout=60)

    fabric.set_counter("leaf2", 2, "PortXmitData", 2**32 - 1)
    before = perfquery.parse(query("-x", "-l", "-a") + query("-l", "-a"))
    fabric.set_counter("leaf2", 2, "SymbolErrorCounter", 77)
    fabric.set_counter("leaf2", 2, "PortCountersExtended.PortXmitData", 10**12)
    after = perfquery.parse(query("-x", "-l", "-a") + query("-l", "-a"))
    found = {p: said(port_findings("p", "infiniband", before[p], after[p], 60)) for p in before}
    assert found == {(lid, p): ["fail port.errors"] if p == 2 else [] for p in range(1, 7)}
    assert bytes_carried("infiniband", before[lid, 2], after[lid, 2]).sent == pytest.approx(4e12)
    summed = query("-a")
    all_ports = 255  # the sum that -a prints
    assert perfquery.parse(summed)[lid, all_ports]["symbol_error"] == 77
    assert perfquery.parse(summed[: summed.index("..77") + 3]) == {(lid, all_ports): {}}
    assert perfquery.parse(fabric.run("perfquery", 99, 1).stdout) == {}


def test_real_iperf3(need, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    client = [need("iperf3"), "-J", "-c", "127.0.0.1", "-p", port, "-t", "1", "-b", "100M"]
    log = tmp_path / "server.log"
    serve = [need("iperf3"), "-s", "-1", "-B", "127.0.0.1", "-p", port, "--forceflush"]
    with log.open("w") as file, subprocess.Popen(serve, stdout=file) as server:
        try:
            wait_until(lambda: "listening" in log.read_text())
            text = subprocess.check_output(client, text=True, timeout=60)
        finally:
            server.kill()
    assert 0.02 < iperf3.parse(f"warning: something\n{text}").gbit < 0.2
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        client[5] = str(deaf.getsockname()[1])
        refused = iperf3.parse(subprocess.run(client, capture_output=True, text=True).stdout)
    assert refused.gbit is None and "refused" in refused.error
    for damaged in (text[:-20], "", "{}", text.replace('"end":', '"error": "gone", "end":')):
        assert iperf3.parse(damaged).gbit is None and iperf3.parse(damaged).error


@pytest.mark.parametrize(
    "text",
    [
        "from,from port,to,to port\nn1,mlx5_0,leaf1,3\nleaf1,3,n1,mlx5_0\n",
        "Hall 2\n\nHost;NIC;Switch;Switch Port;Length\nN1.example.com;mlx5_0;LEAF1;03;3 m\n",
        "Source Rack,SrcDevice,SrcPort,Destination,Destination Port\nr1,n1,mlx5_0,leaf1,Port 3\n",
        "A-Side Device\tA-Side Port\tZ-Side Device\tZ-Side Port\nn1\tmlx5_0\tleaf1\tP3\n",
        "Source,,Destination,\nDevice,Port,Device,Port\nn1,mlx5_0,leaf1,3\n",
        "NIC,Host,Switch,Switch Port\nmlx5_0,n1,leaf1,3\n",
        "server,hca,hca port,leaf switch,port #\nn1,mlx5_0,1,leaf1,3\n",
    ],
)
def test_sheets_as_people_head_them(tmp_path, text):
    (tmp_path / "cables.csv").write_text(text)
    book = openpyxl.Workbook()
    for line in text.splitlines():
        book.active.append([int(c) if c.isdecimal() else c for c in re.split("[,;\t]", line)])
    book.create_sheet("Contacts").append(["name", "phone"])
    book.save(tmp_path / "cables.xlsx")
    remarks = []
    for name in ("cables.csv", "cables.xlsx"):
        (cable,) = read_cabling(tmp_path / name, remarks)
        assert (cable.a.key, cable.b.key) == (("n1", "mlx5_0"), ("leaf1", "3"))
    assert len(remarks) == 1


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [
        ("n1,eth0,leaf1,3\nn2,eth0,LEAF1,03", r"csv:3: LEAF1 port 03 is listed twice; see .*csv:2"),
        ("n1,eth0,leaf1", "csv:2: its 'to port' cell is empty"),
        ("n1,eth0,leaf1,01-Mar", "csv:2: .* has become a date"),
        ("", "lists no cables"),
    ],
)
def test_bad_sheets_are_refused_with_their_row(tmp_path, rows, complaint):
    (tmp_path / "cables.csv").write_text(f"from,from port,to,to port\n{rows}\n")
    with pytest.raises(SpecError, match=complaint):
        read_cabling(tmp_path / "cables.csv")


def test_a_sheet_against_the_fabric(fabric):
    fabric.unlink("leaf2", 1)
    planned = {
        "LEAF1.example.com 1 spine1 1": None,
        "leaf2 1 spine1 2": "fail cable.missing",
        "n1 mlx5_0 leaf1 4": "fail cable.swapped",
        "leaf1 3 n3 mlx5_0": "fail cable.swapped",
        "n2 mlx5_0 leaf2 5": "fail cable.elsewhere",
        "leaf1 1/1/2 spine2 1": "error cable.not_seen",
        "n9 eth0 tor9 1": "error cable.not_seen",
    }
    found = compare(sheet(*planned), discover(fabric))
    assert [c.finding and said([c.finding])[0] for c in found.cables] == list(planned.values())
    assert f"swapped with {found.cables[3].cable.where}" in found.cables[2].finding.message
    assert "n2 port mlx5_0 leads to leaf2 port 3" in found.cables[4].finding.message
    assert found.unlisted == [(("spine2", "2"), ("leaf2", "2"))]


def test_an_adapter_with_no_name_is_known_by_its_guid_or_not_at_all(fabric):
    text = fabric.run("ibnetdiscover").stdout
    found = ibnetdiscover.parse(text.replace("n2 mlx5_0", "MT4129 ConnectX7 Mellanox Technologies"))
    cables = sheet("n2 mlx5_0 leaf2 3")
    assert compare(cables, found).cables[0].status == "not_seen"
    attached = rules.attachments(found, {("n2", "mlx5_0"): fabric.port_guid("n2 mlx5_0")})
    assert compare(cables, found, attached).cables[0].status == "as_planned"


def test_a_sheet_against_lldp():
    chassis = {"tor1.example.com": {"id": {"type": "mac", "value": "02:00:00:00:00:01"}}}
    port = {"id": {"type": "ifname", "value": "Ethernet1/7"}, "descr": "to n1"}
    one = {"eth0": {"via": "LLDP", "chassis": chassis, "port": port}}
    lines = ("via=LLDP", "chassis.name=tor1.example.com", "port.ifname=Ethernet1/7")
    neighbours = lldp.parse("".join(f"lldp.eth0.{line}\n" for line in lines))
    for interfaces in (one, [one]):
        assert lldp.parse(json.dumps({"lldp": {"interface": interfaces}})) == neighbours
    cables = sheet("n1 eth0 tor1 Eth1/7", "n1 eth1 tor1 Eth1/8", "n1 eth2 tor1 Eth1/9")
    found = compare(cables, lldp={"n1": neighbours}, down=[("n1", "eth1")])
    assert [each.status for each in found.cables] == ["as_planned", "missing", "not_seen"]


def test_a_leaf_is_not_condemned_for_its_servers_lack_of_gpudirect():
    slow = (Finding("fail", "links.slow_leaf", "slow"),)
    claims = [
        LinkResult(link, host, 50, slow, leaf)
        for leaf, server in (("leaf A", "n1"), ("leaf B", "n2"))
        for link, host in ((f"{server} port ib0", server), ("", None))
    ]
    severities = [claim.findings[0].severity for claim in excusing({"n1"}, claims)]
    assert severities == ["error", "error", "fail", "fail"]
    claims += [LinkResult(f"{host} port ib0", host, 50, slow, "leaf A") for host in ("n3", "n4")]
    assert excusing({"n1"}, claims)[1].findings[0].severity == "fail"
