"""Keeps the driver from starting the same fruitless run for ever."""

from __future__ import annotations

import math
import time
from collections import Counter
from typing import NamedTuple

from pytest_burnin.campaign.runner.jobs import Job, Kind
from pytest_burnin.ledger.campaign import Campaign
from pytest_burnin.spec.layer import Level

_REFUSALS = 2  # the first may be a race with a person's command
_REST_SECONDS = 600.0  # what refused it, such as Slurm's controller, may be back by then


class Setback(NamedTuple):
    job: Job
    why: str
    standing: object
    until: float
    was_refused: bool


class Setbacks:
    """Each lasts only while the job's servers stand as they did."""

    def __init__(self) -> None:
        self._runs: Counter[tuple[Job, object]] = Counter()
        self._refusals: Counter[Job] = Counter()
        self._known: list[Setback] = []

    def forget(self) -> None:
        self._runs.clear()
        self._known.clear()

    def current(self, campaign: Campaign) -> list[Setback]:
        self._known = [
            each
            for each in self._known
            if each.until > time.monotonic() and each.standing == _standing(campaign, each.job)
        ]
        return self._known

    def barred(self, campaign: Campaign) -> set[tuple[Kind, Level, str]]:
        jobs = (each.job for each in self.current(campaign))
        return {(job.kind, job.level, host) for job in jobs for host in job.hosts}

    def refused(self, campaign: Campaign, job: Job, why: str) -> Setback | None:
        self._refusals[job] += 1
        if self._refusals[job] < _REFUSALS:
            return None
        return self._add(campaign, job, f"pytest refused it: {why}", _REST_SECONDS, True)

    def about_to_start(self, campaign: Campaign, job: Job) -> Setback | None:
        """Errors have their own retries. This is for a run that ends and changes nothing."""
        key = job, _standing(campaign, job)
        self._runs[key] += 1
        if (times := self._runs[key] - 1 - self._refusals[job]) <= campaign.rules.retries + 1:
            return None
        return self._add(campaign, job, f"it has run {times} times to no end", math.inf, False)

    def _add(
        self, campaign: Campaign, job: Job, why: str, seconds: float, was_refused: bool
    ) -> Setback:
        standing = _standing(campaign, job)
        self._known.append(Setback(job, why, standing, time.monotonic() + seconds, was_refused))
        return self._known[-1]


def _standing(campaign: Campaign, job: Job) -> object:
    servers = map(campaign.servers.__getitem__, job.hosts)
    each = tuple((s.stage, s.fresh_from, s.parked_by, s.rechecks) for s in servers)
    fresh_tries = sum(note.kind in ("retried", "continued") for note in campaign.notes)
    return campaign.amended_at, fresh_tries, each
