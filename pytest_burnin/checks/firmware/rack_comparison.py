"""One rack's firmware, beside that of every rack of this run and of `--burnin-peers`."""

from __future__ import annotations

from functools import lru_cache
from typing import Any
from unittest import SkipTest

from pytest_burnin.checks.firmware.versions import key_of, reading_of
from pytest_burnin.diagnosis.hardware.firmware import FirmwareVote, Image, table
from pytest_burnin.diagnosis.measurements.vote import LEAST_FOR_A_VOTE
from pytest_burnin.gates.fleet import Fleet
from pytest_burnin.gates.gate import Gate
from pytest_burnin.gates.peers import Peers
from pytest_burnin.results.evidence import Evidence
from pytest_burnin.results.faults import NotApplicable

_SOURCE = "firmware.versions"
_TOO_FEW_WERE_RUN = "too few of the other servers were run; give a run of them to --burnin-peers"
_EXCUSES = {
    "lone": "no like part to compare with",
    "unreported": "it reports no version",
}


@lru_cache(maxsize=1)
def _vote_among(peers: Peers) -> FirmwareVote:
    """By server and not by rack, since a later run may have taken only some of a rack."""
    latest: dict[str, list[Image]] = {}
    for result in peers.every_result(_SOURCE):
        owned: dict[str, list[Image]] = {}
        for image in map(Image.of, result.ballots):
            owned.setdefault(image.owner, []).append(image)
        latest |= owned
    return FirmwareVote(image for images in latest.values() for image in images)


def check_firmware(fleet: Fleet, gate: Gate, evidence: Evidence) -> None:
    if excuse := fleet.excuse(_SOURCE):
        raise excuse
    peers, vote = fleet.peers, _vote_among(fleet.peers)
    results = peers.results(fleet.server, _SOURCE)
    owners = dict.fromkeys(Image.of(b).owner for result in results for b in result.ballots)
    if not owners:
        raise SkipTest("no firmware was read")
    rulings = [ruling for owner in owners for ruling in vote.rulings(owner)]
    evidence.table("firmware-compared", table(rulings))

    readings: dict[object, Any] = {}
    for ruling in rulings:
        key = key_of(ruling.image)
        if ruling.standing in _EXCUSES:
            readings[key] = NotApplicable(_EXCUSES[ruling.standing])
        elif ruling.standing != "pinned":
            readings[key] = reading_of(ruling)
    if not readings:
        raise NotApplicable("the profile pins every version")
    # A server whose versions are all pinned has nothing left to prove.
    unvoted = set(owners) - {r.image.owner for r in rulings if r.standing != "pinned"}
    pinned = (r.image for r in rulings if r.image.owner in unvoted)
    readings |= {key_of(image): NotApplicable("it is pinned") for image in pinned}
    gate.check(readings)

    voted = (r.image.sort for r in rulings if r.standing in ("lone", "match"))
    too_few = any(vote.voters(sort) < LEAST_FOR_A_VOTE for sort in voted)
    if too_few and peers.members_were_left_out(_SOURCE):
        raise SkipTest(_TOO_FEW_WERE_RUN)
