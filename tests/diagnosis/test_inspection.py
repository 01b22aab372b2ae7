"""Saved tool output: its facts, and what is wrong in it."""

import gzip
import io
import json
import os
from pathlib import Path

import pytest
import tool_output as sample
from tool_output import HEALTHY

from pytest_burnin.diagnosis.logs.inspection import KINDS, inspect

XID = "NVRM: Xid (PCI:0000:9b:00): {}, pid=1, name=x, text"
SAVED_AS = {
    "as it is": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
    "colours": lambda text: "".join(f"\x1b[31m{x}\x1b[0m\n" for x in text.splitlines()).encode(),
    "pasted": lambda text: f"$ sudo run-it\nWelcome \xe9\n{text}\n$ exit".encode(
        "latin-1", "replace"
    ),
    "after a long preamble": lambda text: ("noise\n" * 200_000 + text).encode(),
}


def read(text):
    return inspect(io.BytesIO(text.encode() if isinstance(text, str) else text))


def findings(text):
    return [(f.severity, f.signature, *f.parts) for f in read(text).findings]


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_every_corpus_file_gives_its_expected_facts(saved_as):
    if not (folder := os.environ.get("BURNIN_CORPUS")):
        pytest.skip("BURNIN_CORPUS names no folder of real tool output")
    kinds = set()
    for name, entry in json.loads(Path(folder, "expected.json").read_text()).items():
        kind = name.partition("/")[0]
        if kind in KINDS:
            kinds.add(kind)
            found = read(SAVED_AS[saved_as](Path(folder, name).read_bytes().decode()))
            assert (found.kind, found.facts) == (kind, entry["expect"]), name
            assert "output.incomplete" not in {f.signature for f in found.findings}, name
    assert len(kinds) >= 8


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_output_has_no_findings_however_it_was_saved(name, saved_as):
    found = read(SAVED_AS[saved_as](HEALTHY[name]))
    assert (found.kind, found.findings, found.unread) == (name.split()[0], [], None)
    assert found.facts == read(HEALTHY[name]).facts


@pytest.mark.parametrize(
    "prefix",
    ["[1,0]<stdout>:", " 3: ", "gpu017: ", "gpu017 | ", "gpu1 0 ", "2026-01-02T03:04:05Z "],
)
@pytest.mark.parametrize("name", HEALTHY)
def test_a_rank_or_host_before_each_line_changes_nothing(name, prefix):
    prefixed = "".join(prefix + line for line in HEALTHY[name].splitlines(keepends=True))
    assert read(prefixed) == read(HEALTHY[name])


@pytest.mark.parametrize("name", [name for name in HEALTHY if name not in sample.LOGS])
def test_output_that_is_cut_short_is_never_no_faults(name):
    lines = HEALTHY[name].splitlines(keepends=True)
    for end in range(len("".join(lines[:-1])) + 1):
        found = read(HEALTHY[name][:end])
        assert found.kind is None or found.findings, HEALTHY[name][:end]


def test_a_gzip_file_that_is_cut_short_keeps_what_came_before():
    text = XID.format(79) + "".join(f"\n[ 1.000000] line {n}" for n in range(5000))
    signatures = [signature for _, signature, *_ in findings(gzip.compress(text.encode())[:-500])]
    assert signatures == ["xid.79", "output.incomplete"]


@pytest.mark.parametrize(
    "prefix",
    [
        "[   12.345678] ",
        "[Sun Feb 23 16:24:18 2025] ",
        "[  +0.000003] ",
        "2025-02-23T16:24:18,123456+00:00 ",
        "4,3964,206764307,-;",
        "<4>[   12.345678] ",
        "kern  :warn  : ",
        "Feb 23 16:24:18 gpu017 kernel: ",
        '{"_TRANSPORT":"kernel","MESSAGE":"',
    ],
)
def test_every_form_of_kernel_log(prefix):
    assert (read(f"{prefix}eth0: link up").kind, findings(f"{prefix}eth0: link up")) == (
        "kernel-log",
        [],
    )
    assert findings(prefix + XID.format(79)) == [("fail", "xid.79", "GPU 0000:9b:00")]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([XID.format(13)], [("error", "xid.13", "GPU 0000:9b:00")]),
        ([XID.format(999)], [("error", "xid.999", "GPU 0000:9b:00")]),
        ([XID.format(45)], [("error", "xid.45", "GPU 0000:9b:00")]),
        ([XID.format(106)], []),
        (
            [XID.format(48), "NVRM: Xid (PCI:0018:01:00): 154, GPU Reset Required"],
            [("fail", "xid.48", "GPU 0000:9b:00")],
        ),
        (
            [XID.format(79), "NVRM: Xid (PCI:0000:18:00): 74, caused by previous Xid 79"],
            [("fail", "xid.79", "GPU 0000:9b:00")],
        ),
        (
            [
                "NVRM: Xid (PCI:0018:01:00): 149, EVT Fatal",
                "NVRM: Xid (PCI:0008:01:00): 149, Nonfatal",
            ],
            [("fail", "xid.149", "GPU 0018:01:00"), ("error", "xid.149", "GPU 0008:01:00")],
        ),
        (
            ["NVRM: Xid (PCI:0000:01:00 GPU-I:05 GPU-CI:00): 94, x"],
            [("fail", "xid.94", "GPU 0000:01:00")],
        ),
        (
            [
                "NVRM: The NVIDIA GPU 0000:5D:00.0",
                "NVRM: installed in",
                "NVRM: fallen off the bus and",
            ],
            [("fail", "gpu.lost", "GPU 0000:5d:00")],
        ),
        (
            ["SXid (PCI:0000:05:00.0): 20034, Fatal, Link 6"],
            [("fail", "sxid.20034", "NVSwitch 0000:05:00")],
        ),
        (
            ["SXid (PCI:0000:05:00.0): 12028, Non-fatal"],
            [("error", "sxid.12028", "NVSwitch 0000:05:00")],
        ),
        (["EDAC MC0: 1 UE memory read error"], [("fail", "host.memory_uncorrected", "host")]),
        (
            ["mce: [Hardware Error]: Machine check events logged"],
            [("error", "host.hardware_error", "host")],
        ),
        (
            ["mce: [Hardware Error]: CPU 1: Machine Check: 0 Bank 7: be00000000800400"],
            [("fail", "host.machine_check", "host")],
        ),
        (
            ["mce: [Hardware Error]: CPU 1: Machine Check: 0 Bank 7: 8c00004000010090"],
            [("error", "host.hardware_error", "host")],
        ),
        (["NVRM: Xid (PCI:0000:9b:00>"], [("error", "output.incomplete", "GPU")]),
        (
            ["dmesg: read kernel buffer failed: Operation not permitted"],
            [("error", "output.incomplete", "host")],
        ),
        (
            ["NVRM: Xid (PCI:0018:01:00): 154, Node Reboot Required", XID.format(31)],
            [("error", "xid.154", "GPU 0018:01:00"), ("error", "xid.31", "GPU 0000:9b:00")],
        ),
        (["EDAC MC0: 1 CE memory read error"], []),
        (
            ["pcieport 0000:00:03.0: PCIe Bus Error: severity=Uncorrected (Fatal)"],
            [("fail", "pcie.uncorrected", "PCI device 0000:00:03.0")],
        ),
    ],
)
def test_kernel_events_blame_the_right_part(lines, expected):
    assert findings("\n".join(lines)) == expected


GPU = "GPU 0000:9b:00.0 (module 3, serial 0071)"


@pytest.mark.parametrize(
    ("text", "old", "new", "expected"),
    [
        (
            sample.NVIDIA_SMI,
            "dram_uncorrectable>0",
            "dram_uncorrectable>2",
            ("fail", "ecc.uncorrected", GPU),
        ),
        (
            sample.NVIDIA_SMI,
            "sram_uncorrectable>0",
            "sram_uncorrectable>2",
            ("error", "ecc.lifetime", GPU),
        ),
        (sample.NVIDIA_SMI, ">No<", ">Yes<", ("fail", "remap.failed", GPU)),
        (sample.NVIDIA_SMI, "Not Active", "Active", ("fail", "slowdown.thermal", GPU)),
        (sample.NVIDIA_SMI, "16x</current", "8x</current", ("error", "pcie.width", GPU)),
        (sample.NVIDIA_SMI, ">Enabled<", ">GPU is lost<", ("fail", "gpu.unreadable", GPU)),
        (sample.DCGM_TABLE, "GPU1: Pass", "GPU1: Fail", ("fail", "dcgm.memory", "GPU 1")),
        (sample.DCGM_TABLE, "GPU0: Pass", "GPU0: Fail", ("error", "dcgm.software", "GPU 0")),
        (sample.DCGM_TABLE, "GPU1: Pass", "GPU1: Warn", ("error", "dcgm.memory", "GPU 1")),
        (sample.DCGM_TABLE, "| Pass ", "| Fail ", ("error", "dcgm.software")),
        (
            sample.DCGM_JSON,
            '"2,3", "status" : "Pass"',
            '"3", "status" : "Fail"',
            ("fail", "dcgm.gpu_memory", "GPU 3"),
        ),
        (
            sample.DCGM_JSON,
            '"test_categories"',
            '"runtime_error" : "no GPU", "x"',
            ("error", "dcgm.not_run"),
        ),
        (sample.NCCL_TESTS, "171.50      0", "171.50  1.04858e+06", ("fail", "nccl.wrong")),
        (sample.NCCL_TESTS, ": 0 OK", ": 2 FAILED", ("fail", "nccl.wrong")),
        (
            sample.NCCL_TESTS,
            "# Out",
            "h: Test NCCL failure common.cu:9 'x'\n# Out",
            ("error", "nccl.died"),
        ),
        (
            sample.PERFTEST,
            "---",
            " Completion with error at client\n---",
            ("error", "perftest.failed"),
        ),
        (sample.PERFTEST, "average[Gb/sec]", "average[Tb/sec]", ("error", "perftest.unit")),
        (
            sample.GPU_BURN,
            "errors: 0 - 0",
            "errors: 0 - 7  (WARNING!)",
            ("fail", "gpu_burn.wrong", "GPU 1"),
        ),
        (
            sample.GPU_BURN,
            "errors: 0 - 0",
            "errors: 0  (DIED!)- 0",
            ("fail", "gpu_burn.died", "GPU 0"),
        ),
        (sample.GPU_BURN, "GPU 0: OK", "GPU 0: FAULTY", ("fail", "gpu_burn.wrong", "GPU 0")),
        (sample.GPU_BURN, "162 (511", "0 (0", ("error", "gpu_burn.idle", "GPU 1")),
        (sample.IBSTAT, "Active", "Initializing", ("error", "port.not_active", "mlx5_0 port 1")),
        (
            sample.IBSTAT,
            "InfiniBand\n",
            "InfiniBand\nibpanic: stat failed",
            ("error", "ibstat.aborted"),
        ),
        (
            sample.PERFTEST,
            " #bytes",
            f"{XID.format(79)}\n #bytes",
            ("fail", "xid.79", "GPU 0000:9b:00"),
        ),
    ],
    ids=lambda value: value[1] if isinstance(value, tuple) else "",
)
def test_one_fault_in_healthy_output(text, old, new, expected):
    assert old in text
    assert findings(text.replace(old, new, 1)) == [expected]


def test_nccl_columns_are_read_by_their_header():
    text = """
        #  size count  type  time algbw busbw error  time algbw busbw error
           1024   256 float  20.1  50.0  43.7 2e-07  20.0  51.0  44.6 0e+00
        h:1:2 [0] NCCL INFO comm 0x1 rank 0 nranks 8 - Init COMPLETE
           2048   512 float  20.1  70.0  61.2 2e-07 h:1:2 [0] NCCL INFO Launch mode 999
        # Out of bounds values : 0 OK
    """
    assert read(text).facts == {"peak_busbw_gb_per_s": 61.2, "wrong": None, "complete": True}


@pytest.mark.parametrize(
    ("name", "lines_kept"),
    [
        ("nccl-tests", 4),
        ("perftest", 1),
        ("perftest", 2),
        ("gpu-burn", 2),
        ("dcgm-diag table", 7),
        ("dcgm-diag json", 3),
        ("nvbandwidth", 4),
        ("nvidia-smi", 4),
        ("nvidia-smi-query", 8),
        ("mlxlink", 3),
    ],
)
def test_a_run_that_died_is_not_hidden_by_a_good_one(name, lines_kept):
    whole = HEALTHY[name]
    died = "".join(whole.splitlines(keepends=True)[:lines_kept])
    assert findings(died + whole) == findings(whole + died) == [("error", "output.incomplete")]
    assert findings(whole + whole) == []


def test_a_perftest_run_that_died_is_not_hidden_by_a_later_sweep():
    title, header, row, closing = sample.PERFTEST.splitlines(keepends=True)
    text = title + header + title + header + 3 * row + closing
    assert findings(text) == [("error", "output.incomplete")]


def test_all_the_healthy_outputs_and_some_noise_in_one_file():
    noise = "State: running\nACPI: Unable to map lapic\npeak busbw 480, total time 35\n| a | b |\n"
    assert findings(noise.join([*HEALTHY.values(), ""])) == []


def test_a_failing_dcgm_table_is_read_after_passing_json():
    table = sample.DCGM_TABLE.replace("GPU1: Pass", "GPU1: Fail")
    assert findings(sample.DCGM_JSON + table) == [("fail", "dcgm.memory", "GPU 1")]


def test_dcgm_json_that_lacks_its_start_is_not_hidden_by_a_clean_kernel_log():
    fragment = '"status" : "Fail"}], "test_summary" : {}\n'
    assert findings(fragment + sample.KERNEL_LOG) == [("error", "output.incomplete")]


def test_a_gpu_that_hangs_under_gpu_burn_is_not_ok():
    line = "{0}0.0%  proc'd: {0}00 (500 Gflop/s) - 81 (510 Gflop/s)   errors: 0 - 0\n"
    text = "".join(map(line.format, range(1, 11))) + "Tested 2 GPUs:\nGPU 0: OK\nGPU 1: OK"
    assert findings(text) == [("error", "gpu_burn.stalled", "GPU 1")]


def test_ibstat_of_two_hosts_interleaved_or_begun_midway():
    lines = sample.IBSTAT.splitlines(keepends=True)
    assert findings("".join(f"a: {line}b: {line}" for line in lines)) == []
    assert findings("".join(lines[3:] + lines)) == [("error", "output.incomplete")]


@pytest.mark.parametrize("text", ["[1703500000.123456] UCX ERROR x", "host: a kernel: 5.15.0"])
def test_other_logs_are_not_taken_for_a_clean_kernel_log(text):
    assert read(text).kind is None


@pytest.mark.parametrize(
    "layout",
    [
        "<double_bit><l2_cache>1</l2_cache><device_memory>2</device_memory><total>3</total></double_bit>",
        "<sram_uncorrectable>1</sram_uncorrectable><dram_uncorrectable>2</dram_uncorrectable>",
        "<sram_uncorrectable_parity>1</sram_uncorrectable_parity>"
        "<sram_uncorrectable_secded>2</sram_uncorrectable_secded>",
    ],
)
def test_each_ecc_error_is_counted_once_in_every_layout(layout):
    mig = "<mig_devices><volatile_count><sram_uncorrectable>1</sram_uncorrectable></volatile_count></mig_devices>"  # noqa: E501
    text = f'<gpu id="x">{mig}<ecc_errors><volatile>{layout}</volatile></ecc_errors></gpu>'
    assert read(text).facts["ecc_uncorrected_volatile"] == 3


@pytest.mark.parametrize("entity", ['"expanded"', 'SYSTEM "file://{}"'])
def test_xml_entities_are_not_expanded(tmp_path, entity):
    (tmp_path / "secret").write_text("expanded")
    doctype = f"<!DOCTYPE nvidia_smi_log [<!ENTITY e {entity.format(tmp_path / 'secret')}>]>"
    text = sample.NVIDIA_SMI.replace("<nvidia_smi_log>", f"{doctype}<nvidia_smi_log>")
    found = read(text.replace("NVIDIA H100 80GB HBM3", "&e;"))
    assert "expanded" not in repr(found)
    assert [finding.signature for finding in found.findings] == ["output.incomplete"]


@pytest.mark.parametrize(
    ("error_id", "warning", "severity"),
    [
        (
            41,
            "Thermal violations totaling 0.0 seconds started at 2.0 seconds",
            "error",
        ),
        (43, "Clocks event for GPU 0. clocks_event_reason_sw_thermal_slowdown", "error"),
        (43, "Clocks event for GPU 0. clocks_event_reason_hw_thermal_slowdown", "fail"),
        (46, "GPU 0 is running at PCI link width 8X, which is below the minimum", "error"),
        (86, "GPU 0 was unsuccessfully written to by GPU 1 in a peer-to-peer test", "error"),
        (115, "GPU 0 was unsuccessfully written to by GPU 1 over NVLink", "fail"),
        (113, "GPU 0 was unsuccessfully written to over PCIe: cudaErrorECCUncorrectable", "fail"),
        (44, "There was an internal error during the test: 'uncorrectable ECC error'", "fail"),
    ],
)
def test_dcgm_fails_a_gpu_only_for_what_good_ones_do_not_show(error_id, warning, severity):
    result = {
        "gpu_id": 0,
        "status": "Fail",
        "warnings": [{"error_id": error_id, "warning": warning}],
    }
    category = {"category": "Integration", "tests": [{"name": "pcie", "results": [result]}]}
    document = json.dumps({"DCGM Diagnostic": {"test_categories": [category]}}, indent=1)
    assert findings(document) == [(severity, "dcgm.pcie", "GPU 0")]
