"""The dealings with the user's loop: hand out a batch, hear `check`, watch the optimizer."""

from __future__ import annotations

import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from pytest_burnin.training.records import LoopError, log
from pytest_burnin.training.recovery import Recovery
from pytest_burnin.training.run import Run
from pytest_burnin.training.sensor import Sensor
from pytest_burnin.training.settings import Settings

_ACCUMULATE = "To accumulate gradients, pass accumulate=N and get N batches in each turn"


@dataclass
class Turn:
    """One time round the user's loop."""

    checked: bool = False
    allowed: bool = False
    stepped: bool = False
    overflowed: bool = False  # so GradScaler leaves out the optimizer's step


class Loop:
    def __init__(self, run: Run, recovery: Recovery, settings: Settings) -> None:
        self._run, self._recovery, self._settings = run, recovery, settings
        self._sensor = Sensor(run.parts)
        self.turn: Turn | None = None
        self._resumed = run.resume()
        self._random_at_resume = run.parts.randomness.state_dict()
        self._state_at_resume = run.parts.fingerprint() if self._resumed else None
        self._baseline_was_reset = False
        self._reached: tuple[int | None, int | None] | None = None
        # DDP lays out its buckets anew after its first step (second, with a static graph), which
        # changes how sums round. No replay could repeat those steps, so they are thrown away.
        ranks = run.parts.ranks
        self._rehearsals = 1 + ranks.ddp.static_graph if ranks.ddp and ranks.size > 1 else 0

    def turns(self, steps: int | None, epochs: int | None) -> Generator[Any, None, None]:
        run = self._run
        if self._reached == (steps, epochs):
            log.warning(
                "SpikeGuard: no batches, because the run has already reached this limit. "
                "steps= and epochs= count the whole run, not this call"
            )
        self._enter(epochs)
        hooks = [*self._sensor.attach(), run.parts.optimizer.register_step_pre_hook(self._on_step)]
        try:
            while steps is None or run.step < steps:
                batches = self._draw(epochs)
                if not batches:
                    break
                self._sensor.begin(batches)
                self.turn = turn = Turn()
                try:
                    yield batches if self._settings.accumulate else batches[0]
                finally:
                    # Also after a `break`, or an error on one rank: no collective belongs here.
                    self.turn = None
                    run.step += turn.allowed and (turn.stepped or turn.overflowed)
                self._after(turn, epochs)
            run.checkpoint()
            run.ring.settle()
            self._reached = steps, epochs
        finally:
            for hook in hooks:
                hook.remove()

    def _enter(self, epochs: int | None) -> None:
        run, resumed, self._resumed = self._run, self._resumed, False
        if resumed:
            run.parts.randomness.load_state_dict(self._random_at_resume)
        if self._recovery.under_way:
            self._recovery.act(epochs)
        elif not resumed or self._changed_since_resume():
            # Whatever the user did outside the loop, a replay from earlier would not do again.
            run.checkpoint(alone=True)

    def _changed_since_resume(self) -> bool:
        parts = self._run.parts
        changed = self._baseline_was_reset or parts.fingerprint() != self._state_at_resume
        return parts.ranks.any(changed)

    def _draw(self, epochs: int | None) -> list[Any]:
        stream, wanted = self._run.stream, self._settings.accumulate or 1
        batches: list[Any] = []
        while len(batches) < wanted and (drawn := stream.draw(epochs)):
            batches.append(drawn.batch)
        # Agreeing costs a wait for the device, so only where the data is meant to end.
        if not (not batches if epochs is None else self._run.parts.ranks.any(not batches)):
            return batches
        if self._recovery.under_way:
            raise LoopError("the data ended during a replay: the loader did not restore its place")
        if not stream.number and epochs != 0:
            raise ValueError("the data holds no batches")
        if epochs is None:
            log.warning("SpikeGuard: the data ran out at step %d", self._run.step)
        return []

    def _after(self, turn: Turn, epochs: int | None) -> None:
        run = self._run
        if not turn.checked:
            raise LoopError(f"step {run.step} ended without guard.check(loss). {_ACCUMULATE}")
        if self._rehearsals:
            self._rehearsals -= 1
            run.rewind(run.step)
        elif not turn.allowed:
            self._recovery.act(epochs)  # which also undoes a step that was taken anyway
        elif not turn.stepped and not turn.overflowed:
            raise LoopError(f"step {run.step} ended without optimizer.step(). {_ACCUMULATE}")
        elif run.step % self._settings.checkpoint_every == 0:
            run.checkpoint()

    def _on_step(self, *_: object) -> None:
        if self.turn is not None:
            if not self.turn.checked:
                raise LoopError("call guard.check(loss) before optimizer.step()")
            self.turn.stepped = True

    def check(self, loss: Any, grad_norm: Any) -> bool:
        run, turn = self._run, self.turn
        if turn is None or turn.checked:
            raise LoopError("call guard.check(loss) once in each turn of guard.batches()")
        mark, worst_loss, worst_norm = self._sensor.read(loss, grad_norm)
        turn.checked = True
        if not self._rehearsals:
            scaled = run.parts.scaler is not None
            run.trace[run.step] = mark
            turn.overflowed = scaled and not math.isfinite(worst_norm)
            spike = run.detector.observe(worst_loss, worst_norm, scaled=scaled)
            turn.allowed = self._recovery.allows(spike)
        return turn.allowed

    def reset_baseline(self) -> None:
        self._run.detector.reset()
        self._baseline_was_reset = True
