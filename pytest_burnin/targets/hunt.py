"""Runs a collective on a whole rack or cluster and, if it goes wrong, finds who did it."""

from __future__ import annotations

import re
import statistics
from collections.abc import Callable, Sequence
from typing import Literal

from pytest_burnin.diagnosis.isolation import Isolation, run_searches, search_groups
from pytest_burnin.diagnosis.job_endings import BROKEN
from pytest_burnin.diagnosis.wording import counted, number
from pytest_burnin.results.faults import Finding, Severity
from pytest_burnin.spec.host_lists import fold
from pytest_burnin.targets.group import Group
from pytest_burnin.targets.member import Member
from pytest_burnin.targets.standard import Standard
from pytest_burnin.targets.trials import Trial

Measure = Callable[[list[list[Member]], float], list[Trial]]  # subsets, side by side; seconds
Symptom = Literal["wrong", "broke", "slow"]

_LONGEST_TRIAL_SECONDS = 20.0
_CLEARLY_SLOWER = 0.95  # of the good subsets; near the gate, noise alone would split them
# A job that ends in any other way has met a fault of the software.
_OF_THE_NETWORK = re.compile("nccl|gloo|connect|hung|crashed|stopped|did not finish", re.IGNORECASE)


class _ShowedItself(Exception):
    pass


class Hunt:
    def __init__(
        self, group: Group, what: str, wrong_as: str, measure: Measure, standard: Standard
    ) -> None:
        """`what` is the collective's name, and `wrong_as` the signature of a wrong result."""
        self.looks_for_the_slow = True
        self._group, self._what, self._wrong_as = group, what, wrong_as
        self._measure, self._standard = measure, standard
        self._rows: list[dict[str, object]] = []
        self._round = 0
        # No rerun takes back a wrong result. Only its culprit does.
        self._unexplained: list[tuple[list[str], str]] = group.notes.setdefault(wrong_as, [])

    def attempt(self, seconds: float) -> tuple[Trial, bool]:
        """On all that take part. Also whether any were set aside, so that it is worth another."""
        before = len(self._group)
        (whole,) = self._try([[server.name for server in self._group]], seconds)
        symptom = None if whole.culprits else self._symptom(whole)
        if symptom and len(whole.hosts) > 2:
            self._isolate(whole, symptom, min(seconds, _LONGEST_TRIAL_SECONDS))
        if symptom == "wrong" and len(self._group) == before:
            self._blame_a_lone_witness(whole)
        return whole, len(self._group) < before

    def unexplained_wrong(self) -> list[Finding]:
        if not self._unexplained:
            return []
        name, (hosts, said) = self._group.name, self._unexplained[0]
        wrong = (
            f"the {self._what} on {fold(hosts)} gave a wrong result, whose cause is not isolated"
        )
        return [Finding("fail", self._wrong_as, f"{name}: {wrong}; {said}", [name])]

    def attach_evidence(self) -> None:
        if self._rows:
            self._group.evidence.table(f"{self._what}-rounds", self._rows)

    def _symptom(self, trial: Trial) -> Symptom | None:
        if trial.wrong or trial.broke:
            return "wrong" if trial.wrong else "broke"
        return "slow" if self.looks_for_the_slow and self._standard.is_slow(trial) else None

    def _try(self, subsets: Sequence[Sequence[str]], seconds: float) -> list[Trial]:
        group, self._round = self._group, self._round + 1
        trials = self._measure([[group[host] for host in each] for each in subsets], seconds)
        for trial in trials:
            if trial.wrong and not trial.culprits:
                self._unexplained.append((list(trial.hosts), trial.wrong))
            share = self._standard.share(trial)
            self._rows.append(
                {
                    "round": self._round,
                    "servers": fold(trial.hosts),
                    "outcome": self._symptom(trial) or "good",
                    "GB/s": trial.speed and number(trial.speed),
                    "% of the bound": share and number(share),
                    "set aside": fold(trial.culprits),
                    "details": trial.wrong or trial.broke,
                }
            )
        group.save()
        return trials

    def _isolate(self, whole: Trial, symptom: Symptom, seconds: float) -> None:
        history: list[tuple[Trial, bool | None]] = []

        def measure(rounds: dict[None, list[tuple[str, ...]]]) -> dict[None, list[bool | None]]:
            trials = self._try(rounds[None], seconds)
            if culprits := [host for trial in trials for host in trial.culprits]:
                if symptom == "wrong":
                    self._explain_by(set(filter(self._group.has_failed, culprits)))
                raise _ShowedItself
            verdicts = [self._is_good(trial, symptom) for trial in trials]
            history.extend(zip(trials, verdicts, strict=True))
            return {None: verdicts}

        try:
            search = search_groups(whole.hosts, self._standard.leaves)
            found = run_searches({None: search}, measure)[None]
        except _ShowedItself:
            return
        self._blame(found, symptom, history)

    def _is_good(self, trial: Trial, symptom: Symptom) -> bool | None:
        """Another symptom is no evidence either way."""
        if (shown := self._symptom(trial)) == symptom:
            return False
        if symptom == "slow":
            return None if shown or self._standard.share(trial) is None else True
        return True if shown in (None, "slow") else None

    def _blame(
        self, found: Isolation, symptom: Symptom, history: list[tuple[Trial, bool | None]]
    ) -> None:
        group, leaves = self._group, self._standard.leaves
        good = [trial for trial, verdict in history if verdict]
        behind = {leaf: {h for h in leaves if leaves[h] == leaf} for leaf in found.leaves}
        for name, hosts in ({host: {host} for host in found.guilty} | behind).items():
            own = [(t, verdict) for t, verdict in history if hosts & set(t.hosts)]
            bad = [trial for trial, verdict in own if verdict is False]
            if not bad or (symptom == "slow" and not self._stand_out(bad, good)):
                continue
            severity, signature, sign = self._charge(symptom, bad, hosts)
            tally = f"{len(bad)} of the {counted(len(own), 'subset')} that held"
            rest = f"{counted(len(good), 'other subset')} passed"
            if name in behind:
                part = f"{group} {name}"
                said = f"{tally} its servers {sign}; {rest}, so look at this leaf and its uplinks"
                finding = Finding(severity, f"{signature}.leaf", f"{part}: {said}", [part])
                group.park([group[host] for host in sorted(hosts) if host in group], finding)
            else:
                partners = fold({host for trial in bad for host in trial.hosts} - hosts)
                said = f"{tally} it, with {partners}, {sign}; {rest}"
                group.set_aside(
                    group[name], [Finding(severity, signature, f"{name}: {said}", [name])]
                )
            if symptom == "wrong":
                self._explain_by(hosts)

    def _stand_out(self, bad: list[Trial], good: list[Trial]) -> bool:
        def typical(trials: list[Trial]) -> float:
            return statistics.median(self._standard.share(trial) or 0 for trial in trials)

        return bool(good) and typical(bad) < _CLEARLY_SLOWER * typical(good)

    def _charge(
        self, symptom: Symptom, bad: list[Trial], hosts: set[str]
    ) -> tuple[Severity, str, str]:
        what, standard = self._what, self._standard
        if symptom == "wrong":
            return "fail", self._wrong_as, f"got a wrong result in the {what} ({bad[0].wrong})"
        if symptom == "slow":
            best = max(bad, key=lambda trial: standard.share(trial) or 0)
            return (
                standard.severity,
                standard.gate,
                f"were slow in the {what} (at best {standard.describe(best)})",
            )
        said = next((s for h, s in bad[0].symptoms.items() if h in hosts), bad[0].broke)
        severity: Severity = "fail" if _OF_THE_NETWORK.search(said) else "error"
        return severity, BROKEN, f"broke off in the {what} ({said})"

    def _blame_a_lone_witness(self, whole: Trial) -> None:
        """A spoilt input reaches every rank, so a result that one alone saw was spoilt there."""
        if len(whole.witnesses) == 1 and len(whole.hosts) > 2:
            (part,) = whole.witnesses
            host = part.partition(" ")[0]
            said = f"{part}: it alone got a wrong result from the {self._what}; {whole.wrong}"
            self._group.set_aside(
                self._group[host], [Finding("fail", self._wrong_as, said, [part])]
            )
            self._explain_by({host})

    def _explain_by(self, guilty: set[str]) -> None:
        self._unexplained[:] = [each for each in self._unexplained if not guilty & set(each[0])]
        self._group.save()
