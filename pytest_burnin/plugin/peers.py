"""What every server measured, from this run's journal and from an earlier one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from pytest_burnin.diagnosis.among_servers import Majority, Norm, majority_of, norm_of
from pytest_burnin.results.records import Ballot, Measurement, Result
from pytest_burnin.results.run import Run

Kind = tuple[object, ...]  # parts of one kind should measure alike


def _took(run: Run, server: str, gate: str) -> bool:
    """What a stopped run owes is unfinished, and blames no part."""
    return any(
        brief.test.gate == gate
        and (not brief.unfinished or brief.proven or any(f.parts for f in brief.findings))
        for brief in run.briefs(server)
    )


class Peers:
    def __init__(self, runs: Sequence[Run], delivered: Collection[str] = ()) -> None:
        """Of the `runs` in which a server took a gate, the last speaks. The last of all is this.

        `delivered` are all the hosts of the inventory, chosen or not.
        """
        self._runs, self._delivered = runs, delivered
        self._run_of: dict[str, list[Run]] = defaultdict(list)
        for run in runs:
            for target in run.targets:
                self._run_of[target].append(run)
        self._this_run = runs[-1]
        self._left_out: dict[str, bool] = {}
        self._norms: dict[str, dict[Kind, Norm | None]] = {}
        self._majorities: dict[str, dict[Kind, Majority | None]] = {}

    @property
    def servers(self) -> list[str]:
        return list(self._run_of)

    def __len__(self) -> int:
        return len(self._run_of)

    def took_now(self, server: str, gate: str) -> bool:
        return _took(self._this_run, server, gate)

    def some_were_left_out(self, gate: str) -> bool:
        """By a selection or a stop, and not by any fault of theirs."""
        if gate not in self._left_out:
            took = (_took(self._run_for(server, gate), server, gate) for server in self._run_of)
            self._left_out[gate] = not all(took)
        return self._left_out[gate]

    def members_were_left_out(self, gate: str) -> bool:
        """As `some_were_left_out`, for the servers of racks."""
        took = {
            host
            for run in self._runs
            for rack, hosts in run.plan.members.items()
            if _took(run, rack, gate)
            for host in hosts
        }
        return not took.issuperset(self._delivered)

    def every_result(self, gate: str) -> Iterator[Result]:
        """Of all the runs, the earliest first."""
        for run in self._runs:
            for target in run.targets:
                yield from run.results(target, gate)

    def _run_for(self, server: str, gate: str) -> Run:
        first, *later = self._run_of[server]
        return next((run for run in reversed(later) if _took(run, server, gate)), first)

    def results(self, server: str, gate: str) -> list[Result]:
        return self._run_for(server, gate).results(server, gate)

    def measurements(self, server: str, gate: str) -> Iterator[tuple[Kind, Measurement]]:
        """Of the parts that have not already missed that gate."""
        seen = self._run_for(server, gate).devices.get(server, ())
        devices = {device.part: device for device in seen}
        models = frozenset(device.model for device in devices.values())
        for result in self.results(server, gate):
            for each in result.measurements:
                if each.name == gate and each.held is not False:
                    device, name = devices.get(each.part), each.part.removeprefix(server)
                    yield (device.model, device.position) if device else (models, name), each

    def ballots(self, server: str, gate: str) -> Iterator[tuple[Kind, Ballot]]:
        seed = self._run_for(server, gate).plan.seed
        for result in self.results(server, gate):
            outvoted = {each.part for each in result.measurements if each.held is False}
            yield from (((seed, b.among), b) for b in result.ballots if b.part not in outvoted)

    def norm(self, gate: str, kind: Kind) -> Norm | None:
        if gate not in self._norms:
            values: dict[Kind, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
            for server in self._run_of:
                for its_kind, measurement in self.measurements(server, gate):
                    values[its_kind][server].append(measurement.value)
            self._norms[gate] = {each: norm_of(by_server) for each, by_server in values.items()}
        return self._norms[gate][kind]

    def majority(self, gate: str, kind: Kind) -> Majority | None:
        if gate not in self._majorities:
            digests: dict[Kind, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
            for server in self._run_of:
                for its_kind, ballot in self.ballots(server, gate):
                    digests[its_kind][server].append(ballot.digest)
            self._majorities[gate] = {each: majority_of(cast) for each, cast in digests.items()}
        return self._majorities[gate][kind]
