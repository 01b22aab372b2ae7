"""Looks at a server once, before collection, to choose or complete its profile."""

from __future__ import annotations

import contextlib

from pytest_burnin.diagnosis.readability import unjudgeable
from pytest_burnin.launch.launcher import Launcher
from pytest_burnin.launch.messages import Message
from pytest_burnin.spec.detection import completed_device, detect_profile
from pytest_burnin.spec.draft import Draft
from pytest_burnin.spec.layer import Device
from pytest_burnin.targets.connection import Connection
from pytest_burnin.targets.server import discover, survey


def fit_profile(host: str, launcher: Launcher, named: Draft | None) -> tuple[Draft, Message]:
    """The profile, and what was found. Only a detected one waives what cannot be read."""
    with contextlib.closing(Connection(host, launcher)) as connection:
        found = discover(connection, named.device if named else Device())
        draft = named or detect_profile(found)
        draft.device = completed_device(draft.device, found)
        if not named:
            draft.waive(unjudgeable(survey(connection, found), draft.freeze()))
    return draft, found
