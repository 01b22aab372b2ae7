"""Keeps calling a server of a rack or cluster that was lost, while the others go on."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from pytest_burnin.diagnosis.crashes.lost_server import CALL_SECONDS, Loss
from pytest_burnin.launch.build import build
from pytest_burnin.launch.child import Stopwatch, attend, stop
from pytest_burnin.launch.launcher import Launcher
from pytest_burnin.launch.messages import Message


class LostMember(threading.Thread):
    """Fills in `loss`, and then calls `on_end`."""

    def __init__(
        self,
        loss: Loss,
        hello: Message,
        launcher: Launcher,
        dead_after: float,
        on_end: Callable[[], None],
    ) -> None:
        super().__init__(daemon=True)
        self.loss = loss
        self.log = ""  # the server's kernel log, if it came back
        self._hello = hello
        self._launcher = launcher
        self._dead_after = dead_after
        self._on_end = on_end

    def run(self) -> None:
        loss, began = self.loss, time.monotonic()
        while True:
            answer, said = self._call()
            loss.waited = time.monotonic() - began
            if answer:
                loss.take_answer(answer)
                self.log = answer["log"]
            else:
                loss.found = self._launcher.fate(loss.host, said) or "unknown"
            if answer or loss.found == "rebooted" or loss.waited >= self._dead_after:
                break
            time.sleep(loss.pause)
        self._on_end()

    def _call(self) -> tuple[Message | None, str]:
        launcher, host = self._launcher, self.loss.host
        try:
            keeper = launcher.start(host, "pytest_burnin.agent.keeper")
        except OSError as error:
            return None, str(error)
        privileged = launcher.terms(host).get("privileged") or []
        keeper.send(
            {"build": build(), "privileged": privileged, "earlier": self._hello, "work": None}
        )
        patience = Stopwatch()
        while keeper.returncode is None and patience.seconds() < CALL_SECONDS:
            attend([keeper])
        stop([keeper])
        return next((m for m in keeper.messages if m.get("event") == "log_since"), None), keeper.log
