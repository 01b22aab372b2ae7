"""Makes many calls at once. The threads are daemons, since a pool's would hold up Ctrl-C."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


def fan_out(
    calls: Mapping[Key, Callable[[], Value]],
    most_at_once: int | None = None,
    meanwhile: Callable[[list[Key], float], None] | None = None,
) -> dict[Key, Value]:
    """Each call has its own deadline. If any raises, that is raised once all have ended.

    `meanwhile` is called each second, with the unfinished calls and the seconds that passed.
    """
    waiting = list(calls)
    turns = iter(waiting)
    outcomes: dict[Key, Any] = {}
    errors: list[BaseException] = []

    def work() -> None:
        for key in turns:
            try:
                outcomes[key] = calls[key]()
            except BaseException as error:
                outcomes[key] = None
                errors.append(error)

    threads = [threading.Thread(target=work, daemon=True) for _ in waiting[:most_at_once]]
    try:
        for thread in threads:
            thread.start()
        counted_to = time.monotonic()
        for thread in threads:
            while thread.is_alive():
                thread.join(max(0, counted_to + 1 - time.monotonic()))
                if (now := time.monotonic()) >= counted_to + 1:
                    if meanwhile:
                        meanwhile([key for key in calls if key not in outcomes], now - counted_to)
                    counted_to = now
    finally:
        waiting.clear()  # after Ctrl-C, no further call starts
    if errors:
        raise errors[0]
    return {key: outcomes[key] for key in calls}
