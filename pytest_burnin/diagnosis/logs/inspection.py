"""Reads saved output of any known kind, and says what is wrong."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from pytest_burnin.diagnosis.logs import tool_runs
from pytest_burnin.diagnosis.logs.outcome import Diagnosis, diagnose_complaints
from pytest_burnin.diagnosis.telemetry.kernel_events import diagnose_kernel_log
from pytest_burnin.formats.gpu_burn import GpuBurn
from pytest_burnin.formats.ibstat import Ibstat
from pytest_burnin.formats.kernel_log import KernelLog
from pytest_burnin.formats.mlxlink import Mlxlink
from pytest_burnin.formats.nccl_tests import NcclTests
from pytest_burnin.formats.parser import Parser, PastLimit, blocks, excerpt
from pytest_burnin.formats.perftest import Perftest
from pytest_burnin.nvidia.dcgm_findings import diagnose_dcgm
from pytest_burnin.nvidia.dcgm_output import DcgmDiag
from pytest_burnin.nvidia.gpu_state import diagnose_nvidia_smi
from pytest_burnin.nvidia.logs import BugReport, FabricManagerLog
from pytest_burnin.nvidia.nccl_log import NcclLog
from pytest_burnin.nvidia.nvbandwidth import Nvbandwidth
from pytest_burnin.nvidia.nvidia_smi import NvidiaSmi
from pytest_burnin.nvidia.nvidia_smi_text import SmiQuery, SmiTable
from pytest_burnin.results.faults import Finding

# The kernel log is last, because its timestamps turn up in other output too.
_RULES: dict[Callable[[], Parser], Callable[[Any], Diagnosis]] = {
    BugReport: tool_runs.diagnose_bug_report,
    NvidiaSmi: diagnose_nvidia_smi,
    SmiQuery: diagnose_nvidia_smi,
    SmiTable: diagnose_nvidia_smi,
    DcgmDiag: diagnose_dcgm,
    NcclTests: tool_runs.diagnose_nccl_tests,
    NcclLog: diagnose_complaints,
    Nvbandwidth: tool_runs.diagnose_nvbandwidth,
    Perftest: tool_runs.diagnose_perftest,
    GpuBurn: tool_runs.diagnose_gpu_burn,
    Ibstat: tool_runs.diagnose_ibstat,
    Mlxlink: tool_runs.diagnose_mlxlink,
    FabricManagerLog: diagnose_complaints,
    KernelLog: diagnose_kernel_log,
}
KINDS = [make().kind for make in _RULES]
_ALARMING_WORDS = (
    *("ERROR", "Error:", "error:", "FAIL", "Fail", "failed", "FATAL", "Fatal", "fatal"),
    *("CRITICAL", "Critical", "Traceback", "Segmentation fault", "core dumped", "not found"),
    *("Permission denied", "No such file"),
)
_ALARMING = re.compile(rf"({'|'.join(_ALARMING_WORDS)})(ED|ed|URE)?(?!\w)")


@dataclass
class Inspection:
    kind: str | None = None  # None: not understood
    facts: dict[str, Any] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unread: str | None = None  # why it is not clean, even if nothing was found


def inspect(stream: BinaryIO) -> Inspection:
    """Every parser sees the text, so a dmesg pasted below a healthy benchmark is not missed."""
    parsers = {make(): diagnose for make, diagnose in _RULES.items()}
    overall, inspection, stray = Diagnosis(), Inspection(), None
    try:
        for block in blocks(stream):
            lines = block.split("\n")
            for parser in parsers:
                for line in parser.wanted(block, lines):
                    parser.feed(line)
            if not stray and any(word in block for word in _ALARMING_WORDS):
                stray = _first_stray(lines, parsers)
    except PastLimit as error:
        inspection.unread = f"it was not read to its end, because {error}"
    except (OSError, EOFError, zlib.error) as error:
        overall.cut_short(f"it could not be read to its end ({error})")

    for parser, diagnose in parsers.items():
        if not parser.recognised:
            continue
        parser.close()
        if inspection.kind is None:
            inspection.kind, inspection.facts = parser.kind, parser.facts()
        else:
            overall.notes.append(f"it also holds {parser.kind} output, which was judged too")
        diagnosis = diagnose(parser)
        overall.findings += diagnosis.findings
        overall.notes += diagnosis.notes
    distinct = {finding.message: finding for finding in overall.findings}.values()
    inspection.findings = sorted(distinct, key=lambda finding: finding.severity != "fail")
    inspection.notes = list(dict.fromkeys(overall.notes))
    if stray and inspection.kind and not (inspection.findings or inspection.unread):
        inspection.unread = f"a line of no known kind may tell of a fault: {stray}"
    return inspection


def _first_stray(lines: Iterable[str], parsers: Iterable[Parser]) -> str | None:
    """An alarming line of some other program's, beside which a clean log proves little."""
    known = [parser.own_line for parser in parsers if parser.own_line]
    strays = (x for x in lines if _ALARMING.search(x) and not any(k.search(x) for k in known))
    return next(map(excerpt, strays), None)
