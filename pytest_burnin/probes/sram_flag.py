"""The SRAM flag, which NVML gives only to root, from `nvidia-smi -q -x` run as root."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytest_burnin.diagnosis import readability
from pytest_burnin.probes.privileged import GPU_REPORT, Reading

_FLAG = readability.SRAM_FLAG
_MEANINGS = {"Yes": True, "No": False}
_REASONS = {"N/A": readability.NOT_SUPPORTED, None: readability.TOO_OLD}


def fill_in(
    gpus: Mapping[str, Any], privileged: Sequence[str], meanwhile: Callable[[], None]
) -> None:
    """Completes those of the snapshots, by UUID, that were denied the flag."""
    denied = [u for u, gpu in gpus.items() if gpu["unread"].get(_FLAG) == readability.NO_PERMISSION]
    if not (denied and privileged):
        return
    answer = Reading(privileged, GPU_REPORT).wait(meanwhile)
    # One lost GPU makes nvidia-smi fail, and the others' flags still stand.
    stated = _stated_flags(answer.output.decode(errors="replace"))
    for uuid in denied:
        state, unread = gpus[uuid]["state"], gpus[uuid]["unread"]
        if uuid not in stated:
            why = "nvidia-smi does not list this GPU" if stated else answer.why
            unread[_FLAG] = readability.root_failed(privileged, why)
        elif (word := stated[uuid]) in _MEANINGS:
            state[_FLAG] = _MEANINGS[word]
            del unread[_FLAG]
        else:
            why = f"nvidia-smi gives it as {word!r}"
            unread[_FLAG] = _REASONS.get(word) or readability.root_failed(privileged, why)


def _stated_flags(report: str) -> dict[str, Any]:
    """By UUID, the flag's own word, since "No" and "N/A" must not be confused."""
    stated = {}
    for gpu in report.split("</gpu>")[:-1]:
        if uuid := re.search(r"<uuid>([^<]{1,80})<", gpu):
            flag = re.search(rf"<{_FLAG}>([^<]{{0,80}})<", gpu)
            stated[uuid[1].strip()] = flag and flag[1].strip()
    return stated
