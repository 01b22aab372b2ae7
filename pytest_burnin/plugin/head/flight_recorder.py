"""The last that was heard from a server, kept on the head in case it dies."""

from __future__ import annotations

import json
import time
from collections import deque

from pytest_burnin.diagnosis.telemetry.series import Series
from pytest_burnin.launch.protocols.worker import Progress
from pytest_burnin.results.clock import timestamp
from pytest_burnin.results.evidence import TELEMETRY_SUFFIX, Evidence
from pytest_burnin.targets.monitor_evidence import VITALS

_KEPT = 60  # one comes each second


class LastMoments:
    def __init__(self) -> None:
        self._moments: deque[tuple[float, str, str]] = deque(maxlen=_KEPT)

    def add(self, progress: Progress) -> None:
        self._moments.append((time.time(), progress["text"], progress["vitals"]))

    def attach(self, evidence: Evidence) -> None:
        if not self._moments:
            return
        began, series = self._moments[0][0], Series(1)
        for at, _, vitals in self._moments:
            for device, values in json.loads(vitals).items():
                series.add(at - began, device, dict(zip(VITALS, values, strict=True)))
        if rows := series.rows(began):
            evidence.table(f"last{TELEMETRY_SUFFIX}", rows)
        lines = (f"{timestamp(at)} {text}\n" for at, text, _ in self._moments)
        evidence.text("last-progress.log", "".join(lines))
