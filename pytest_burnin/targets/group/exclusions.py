"""Which servers of a rack or cluster still take part, and why the others do not."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from pytest_burnin.diagnosis.crashes.connect_errors import why_unreached
from pytest_burnin.diagnosis.crashes.lost_server import Loss, judge_loss
from pytest_burnin.launch.launcher import Launcher
from pytest_burnin.launch.messages import Message
from pytest_burnin.results.faults import Finding
from pytest_burnin.targets.group.node import Member
from pytest_burnin.targets.group.node_loss import LostMember

_SAME_MOMENT_SECONDS = 6.0


class Membership:
    def __init__(
        self,
        launcher: Launcher,
        dead_after: float,
        lenient: Collection[str],
        on_fault: Callable[[Finding], None],
        keep: Callable[[str, Message], None],
    ) -> None:
        """`keep` hands a server's standing to the run's later workers, which `recall` it."""
        self._keep = keep
        self.aside: dict[str, list[Finding]] = {}
        self._launcher = launcher
        self._dead_after = dead_after
        self._lenient = lenient
        self._on_fault = on_fault
        self._news: list[Finding] = []
        self._lost: dict[str, float] = {}  # when each had last spoken
        self._back: set[str] = set()  # of those, on a resume
        self._searches: dict[str, LostMember] = {}
        self._lock = threading.RLock()

    def set_aside(self, host: str, findings: Sequence[Finding]) -> None:
        with self._lock:
            known = self.aside.setdefault(host, [])
            for finding in findings:
                if host not in finding.servers_among([host]):
                    finding = replace(finding, parts=[host, *finding.parts])
                if finding not in known:
                    known.append(finding)
                    self._news.append(finding)
                    self._on_fault(finding)
            if failures := [finding for finding in known if finding.severity == "fail"]:
                self._keep(host, {"failures": failures})

    def recall(self, server: Member, standing: Message) -> None:
        """One that failed stays out. One that was lost must first say what became of it."""
        host = server.name
        if failures := standing.get("failures"):
            self.aside[host] = [Finding(**finding) for finding in failures]
        elif hello := standing.get("hello"):
            self._lost[host] = standing["heard"] - time.time() + time.monotonic()
            loss = Loss(host, standing["how"], standing["under_load"], others_answer=False)
            search = LostMember(loss, hello, self._launcher, 0, lambda: None)
            search.run()
            if loss.found in ("same_boot", "rebooted"):
                self._back.add(host)
                finding = self._judge(server, search)
                if finding.severity == "fail":
                    self.set_aside(host, [finding])
                else:
                    self._keep(host, {})

    def park(self, hosts: Sequence[str], finding: Finding) -> None:
        with self._lock:
            self.aside |= {host: [] for host in hosts if host not in self.aside}
            self._news.append(finding)
            self._on_fault(finding)

    def report(self, findings: Sequence[Finding]) -> None:
        """With the check that is running, though nobody is set aside for them."""
        with self._lock:
            self._news += findings

    def take_news(self, later_gates: Collection[str]) -> list[Finding]:
        with self._lock:
            later = [f for f in self._news if f.signature.removesuffix(".leaf") in later_gates]
            news, self._news = [f for f in self._news if f not in later], later
        return news

    def was_lost(self, host: str) -> bool:
        return host in self._lost and host not in self._back

    @property
    def is_searching(self) -> bool:
        return any(search.is_alive() for search in self._searches.values())

    def lose(self, server: Member, how: str, others_answer: Callable[[], bool]) -> None:
        """It is an error at once, and a failure later if the evidence says so."""
        host, heard = server.name, server.access.connection.last_heard
        how = how.removeprefix(f"{host}: ")
        if heard and self._launcher.is_remote and "died" in how:  # its last words are the login's
            how = "the connection ended"
        if not server.hello or not heard:
            said = how.removeprefix("the agent died (").removesuffix(")")
            signature, words = why_unreached(self._launcher.python, said)
            words = f"it could take no part in this or any later check: {words}"
        else:
            signature, words = "server.lost", f"it was set aside when it was lost ({how})"
            self._lost[host] = heard
            self._back.discard(host)
        self.set_aside(host, [Finding("error", signature, f"{host}: {words}", [host])])
        if server.hello and heard and self._launcher.is_remote:
            loss = Loss(host, how, server.under_load)
            since = time.time() - (time.monotonic() - heard)
            self._keep(
                host,
                {"hello": server.hello, "how": how, "under_load": loss.under_load, "heard": since},
            )
            conclude = partial(self._conclude, server, others_answer)
            self._searches[host] = LostMember(
                loss, server.hello, self._launcher, self._dead_after, conclude
            )
            self._searches[host].start()

    def _conclude(self, server: Member, others_answer: Callable[[], bool]) -> None:
        search = self._searches[server.name]
        search.loss.others_answer = others_answer()
        finding = self._judge(server, search)
        if search.loss.found in ("same_boot", "rebooted") and finding.severity != "fail":
            self._keep(server.name, {})
        self.set_aside(server.name, [finding])

    def _judge(self, server: Member, search: LostMember) -> Finding:
        loss, moment = search.loss, self._lost[server.name]
        if search.log:
            server.backlog.evidence.text("kernel-log-after-it-was-lost.log", search.log)
        if judge_loss(loss, self._lenient).severity == "fail":
            time.sleep(max(0, _SAME_MOMENT_SECONDS - loss.waited))  # to hear of other losses
        moments = list(self._lost.values())
        loss.others_lost = sum(abs(at - moment) <= _SAME_MOMENT_SECONDS for at in moments) - 1
        return judge_loss(loss, self._lenient)
