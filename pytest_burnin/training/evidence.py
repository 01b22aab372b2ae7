"""One JSON file for each incident on each rank, which is also how incidents outlive a process."""

from __future__ import annotations

import json
import math
import socket
import tempfile
from dataclasses import asdict, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

from pytest_burnin.training.inquiry import Attempt
from pytest_burnin.training.ranks import Ranks
from pytest_burnin.training.records import FORMAT, Incident, log
from pytest_burnin.training.ring import write_atomically


def _identity(ranks: Ranks) -> dict[str, Any]:
    identity = {"rank": ranks.rank, "host": socket.gethostname(), "device": str(ranks.device)}
    if ranks.device.type == "cuda":
        properties = torch.cuda.get_device_properties(ranks.device)
        identity |= {"name": properties.name, "uuid": f"GPU-{properties.uuid}"}
    return identity


def _steps(attempt: Attempt) -> list[dict[str, Any]]:
    def plain(value: Any) -> Any:
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    return [
        {"step": step, **{name: plain(value) for name, value in mark._asdict().items()}}
        for step, mark in attempt.trace.items()
    ]


class Casebook:
    def __init__(self, folder: Path | None, ranks: Ranks) -> None:
        self._folder, self._ranks = folder, ranks
        self.incidents: list[Incident] = []
        self._last = 0
        for path in sorted(folder.glob("incident-[0-9][0-9][0-9][0-9].json")) if folder else ():
            self._last = int(path.stem[-4:])
            try:
                saved = json.loads(path.read_text())["incident"]
                saved |= {"ranks": tuple(saved["ranks"]), "skipped": range(*saved["skipped"])}
                self.incidents.append(Incident(**saved, evidence=path))
            except (OSError, ValueError, KeyError, TypeError) as error:
                log.warning("SpikeGuard could not read %s: %r", path, error)

    def record(self, incident: Incident, attempts: list[Attempt]) -> Incident:
        identities = self._ranks.gather(_identity(self._ranks))
        fields = asdict(incident) | {"skipped": [incident.skipped.start, incident.skipped.stop]}
        del fields["evidence"]
        content = {
            "format": FORMAT,
            "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "incident": fields,
            "diverged": [identities[rank] for rank in incident.ranks],
            "written_by": identities[self._ranks.rank],
            "torch": torch.__version__,
            "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
            "runs": [{"spike": attempt.spike, "steps": _steps(attempt)} for attempt in attempts],
        }
        self._last += 1
        try:
            self._folder = self._folder or Path(tempfile.mkdtemp(prefix="spike-guard-"))
            path = self._folder / f"incident-{self._last:04}.json"
            write_atomically(path, lambda file: file.write(json.dumps(content, indent=1).encode()))
            incident = replace(incident, evidence=path)
        except OSError as error:
            log.warning("SpikeGuard could not write its evidence: %s", error)
        self.incidents.append(incident)
        log.warning("SpikeGuard: %s Evidence: %s", incident, incident.evidence)
        return incident
