"""Keeps calling a server that was lost, until it answers or its time is up."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection

from pytest_burnin.diagnosis.crashes.lost_server import CALL_SECONDS, Loss, judge_loss
from pytest_burnin.launch.child import Stopwatch
from pytest_burnin.launch.protocols.keeper import Hello
from pytest_burnin.plugin.head.worker_pool import HeadState, WorkerProcess
from pytest_burnin.results.faults import Finding

_LATELY_SECONDS = 30.0


class LostServer:
    def __init__(
        self,
        head: HeadState,
        loss: Loss,
        hello: Hello,
        lenient: Collection[str],
        on_news: Callable[[], None],
    ) -> None:
        self.loss = loss
        self.log = ""  # the server's kernel log, if it came back
        self.call: WorkerProcess | None = None
        self._head = head
        self._hello = hello
        self._lenient = lenient
        self._on_news = on_news
        self._called = loss.host
        self._waiting, self._in_the_call = Stopwatch(), Stopwatch()
        self._next_call = 0.0
        self._is_over = False
        head.lost[loss.host] = head.heard[loss.host]

    def finding(self) -> Finding | None:
        """None until it is known."""
        if not self._is_over:
            self._advance()
        if not self._is_over:
            return None
        condemns = judge_loss(self.loss, self._lenient).severity == "fail"
        if condemns and not self._head.knows_who_went_with(self.loss.host):
            return None
        return self.finding_so_far()

    def finding_so_far(self) -> Finding | None:
        """Without waiting to hear of other losses."""
        if not self._is_over:
            return None
        self.loss.others_lost = self._head.lost_with(self.loss.host)
        return judge_loss(self.loss, self._lenient)

    def _advance(self) -> None:
        waited = self._waiting.seconds()
        if self.call is None:
            if waited >= self._next_call:
                self._make_call(self.loss.host, self._hello)
            return
        answer = next((m for m in self.call.messages if m["event"] == "log_since"), None)
        in_time = self._in_the_call.seconds() < CALL_SECONDS
        if not answer and self.call.returncode is None and in_time:
            return
        self.call.kill()
        said, self.call = self.call.log, None
        if self._called != self.loss.host:
            self.loss.others_answer, self._is_over = bool(answer), True
        elif answer:
            self.loss.take_answer(answer)
            self.log, self._is_over = answer["log"], True
        else:
            self._on_no_answer(said, waited)

    def _on_no_answer(self, said: str, waited: float) -> None:
        head, loss = self._head, self.loss
        loss.found, loss.waited = head.launcher.fate(loss.host, said) or "unknown", waited
        if loss.found != "rebooted" and waited < head.dead_after:
            self._next_call = waited + loss.pause
            return
        witness = head.witness_for(loss.host)
        lately = max(time.monotonic() - _LATELY_SECONDS, head.lost[loss.host] + waited / 2)
        loss.others_answer = bool(witness and head.heard[witness] > lately)
        if loss.found == "silent" and witness and not loss.others_answer:
            self._make_call(witness, None)
        else:
            self._is_over = True

    def _make_call(self, host: str, earlier: Hello | None) -> None:
        self._called, self._in_the_call = host, Stopwatch()
        try:
            self.call = self._head.start_keeper(host, earlier, self._on_news, None)
        except OSError:
            self.loss.others_answer, self._is_over = False, True
