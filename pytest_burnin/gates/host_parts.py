"""What one host is made of, beside the like servers of its fleet."""

from __future__ import annotations

from pytest_burnin.diagnosis.measurements.fleet_stats import stock_of
from pytest_burnin.diagnosis.measurements.vote import LEAST_FOR_A_VOTE
from pytest_burnin.gates.fleet import Fleet
from pytest_burnin.gates.gate import Gate
from pytest_burnin.results.faults import NotApplicable
from pytest_burnin.results.numbers import counted, number
from pytest_burnin.results.records import Reading

_MEMORY = "host_memory"
_NOUNS = {"cpu_cores": "processor core", "nics": "network function", "drives": "drive"}
HOST_PARTS = [f"census.{key}" for key in (_MEMORY, *_NOUNS)]
# The kernel reserves a little more or less. One DIMM in 64 is 1.6%.
_SHARE_OF_MEMORY, _LEAST_GIB = 0.01, 1.0


def check_host_parts(fleet: Fleet, gate: Gate) -> None:
    source = f"census.{gate.key}"
    if fleet.profile.gates[source].min is not None:
        raise NotApplicable("the profile states what was ordered")
    if excuse := fleet.excuse(source, LEAST_FOR_A_VOTE):
        raise excuse
    if not (cast := next(fleet.peers.ballots(fleet.server, source), None)):
        raise NotApplicable("the kernel does not show it")
    kind, ballot = cast
    if not (usual := fleet.peers.usual(source, kind)):
        raise fleet.too_few(source, kind, LEAST_FOR_A_VOTE)

    own, places = stock_of(ballot.digest)
    slack = max(_LEAST_GIB, _SHARE_OF_MEMORY * usual.amount) if gate.key == _MEMORY else 0
    lacking = usual.amount - own if abs(usual.amount - own) > slack else 0
    has = f"{number(own)} GiB of memory" if slack else counted(int(own), _NOUNS[gate.key])
    apart = f"{number(abs(lacking))} GiB" if slack else number(abs(lacking))
    words = f"it has {has}, which is {apart} {'less' if lacking > 0 else 'more'} than"
    if lacking < 0:
        gate.note(f"{words} most like servers have")
    share = f"{usual.having:,} of {usual.servers:,} like servers have"
    if places < usual.places:  # else its buses are numbered in another way
        absent = sorted(usual.places - places)
        share += f"; it lacks {'those' if absent[1:] else 'the one'} at {', '.join(absent)}"
    fix = f"look for what is missing or dead, or give {source} the min that was ordered"
    gate.check(Reading(max(0, lacking), f"{words} {share}; {fix}"))
