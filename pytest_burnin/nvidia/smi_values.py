"""What NVML withholds from a snapshot, from `nvidia-smi -q -x`.

NVML gives the SRAM flag only to root. nvml.h and pynvml disagree on the layout of the flag for
unrepairable memory, and the fields of the slowdown totals were renumbered before driver 590.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytest_burnin.diagnosis import permissions
from pytest_burnin.diagnosis.permissions import SRAM_FLAG, UNREPAIRABLE_FLAG
from pytest_burnin.probes.privileged import GPU_REPORT, Reading

_MEANINGS = {"Yes": True, "No": False}
_REASONS = {"N/A": permissions.NOT_SUPPORTED, None: permissions.TOO_OLD}
_TOTALS = {
    "hardware_thermal_s": "clocks_event_reasons_counters_hw_therm_slowdown",
    "brake_s": "clocks_event_reasons_counters_hw_power_brake",
}
_FIRST_WITH_UNREPAIRABLE_FLAG = 9  # Hopper's compute capability


class _Report:
    def __init__(self, prefix: Sequence[str], meanwhile: Callable[[], None]) -> None:
        self.is_plain = not prefix
        self.answer = Reading(prefix, GPU_REPORT).wait(meanwhile)
        # One lost GPU makes nvidia-smi fail, and the others' values still stand.
        sections = self.answer.output.decode(errors="replace").split("</gpu>")[:-1]
        self.gpus = {uuid: text for text in sections if (uuid := _word(text, "uuid"))}


def _word(section: str, tag: str) -> str | None:
    """As it is written, since "No" and "N/A" must not be confused."""
    found = re.search(rf"<{tag}>([^<]{{0,80}})<", section)
    return found[1].strip() if found else None


def fill_in(
    gpus: Mapping[str, Any],
    identities: Sequence[Mapping[str, Any]],
    privileged: Sequence[str],
    meanwhile: Callable[[], None],
) -> None:
    """Completes the snapshots, which are by UUID."""
    report = None
    denied = [u for u, g in gpus.items() if g["unread"].get(SRAM_FLAG) == permissions.NO_PERMISSION]
    if denied and privileged:
        report = _Report(privileged, meanwhile)
        for uuid in denied:
            _take_sram_flag(gpus[uuid], uuid, report, privileged)
    for identity in identities:
        gpu = gpus[identity["uuid"]]
        if gpu["state"].get(UNREPAIRABLE_FLAG, False) is not None or gpu["fault"]:
            continue
        if not report or not (report.gpus or report.is_plain):
            report = _Report((), meanwhile)
        _take_the_rest(gpu, identity, report)


def _take_sram_flag(
    gpu: Mapping[str, Any], uuid: str, report: _Report, privileged: Sequence[str]
) -> None:
    state, unread = gpu["state"], gpu["unread"]
    if uuid not in report.gpus:
        why = "nvidia-smi does not list this GPU" if report.gpus else report.answer.why
        unread[SRAM_FLAG] = permissions.root_failed(privileged, why)
    elif (word := _word(report.gpus[uuid], SRAM_FLAG)) in _MEANINGS:
        state[SRAM_FLAG] = _MEANINGS[word]
        del unread[SRAM_FLAG]
    else:
        why = f"nvidia-smi gives it as {word!r}"
        unread[SRAM_FLAG] = _REASONS.get(word) or permissions.root_failed(privileged, why)


def _take_the_rest(gpu: Mapping[str, Any], identity: Mapping[str, Any], report: _Report) -> None:
    """A driver that states none of these is too old for them, which is no fault."""
    section = report.gpus.get(identity["uuid"], "")
    gpu["state"][UNREPAIRABLE_FLAG] = _MEANINGS.get(_word(section, UNREPAIRABLE_FLAG) or "")
    may_have_it = (identity.get("capability") or [0])[0] >= _FIRST_WITH_UNREPAIRABLE_FLAG
    if may_have_it and not section and report.answer.status != 0:
        why = f"nvidia-smi did not give the flag for unrepairable memory ({report.answer.why})"
        gpu["unread"][UNREPAIRABLE_FLAG] = why
    for name, tag in _TOTALS.items():
        if total := re.fullmatch(r"(\d+) us", _word(section, tag) or ""):
            gpu["counters"].setdefault(name, int(total[1]) / 1e6)
