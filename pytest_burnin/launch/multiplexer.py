"""Reads from a thousand child processes, at the cost of only those that have written."""

from __future__ import annotations

import resource
import select
import time
from collections.abc import Callable

from pytest_burnin.launch.child import Child

_FILES_FOR_EACH_CHILD = 3
_SPARE_FILES = 128
_MOST_AT_ONCE = 64  # so that deadlines and signals are seen to in a flood
_SWEEP_SECONDS = 2.0
_EXIT_SECONDS = 0.005


def allow_open_files(wanted: int) -> int:
    """Raises the soft limit towards `wanted`, as far as the hard one lets it, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = max(soft, min(hard, wanted))
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return allowed


def make_room_for(children: int) -> int:
    """Raises the limit on open files, and returns how many of `children` it allows."""
    allowed = allow_open_files(_FILES_FOR_EACH_CHILD * children + _SPARE_FILES)
    return max(1, min(children, (allowed - _SPARE_FILES) // _FILES_FOR_EACH_CHILD))


class Multiplexer:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._by_file: dict[int, Child] = {}
        self._listeners: dict[Child, Callable[[], None]] = {}
        self._leaving: set[Child] = set()  # they have closed their output
        self._swept = time.monotonic()

    def add(self, child: Child, on_news: Callable[[], None]) -> None:
        """Until it has ended. A pipe that is closed leaves the epoll by itself."""
        stdin, *outputs = child.pipes
        self._listeners[child] = on_news
        wanted = dict.fromkeys(outputs, select.EPOLLIN) | {stdin: select.EPOLLOUT | select.EPOLLET}
        for pipe, events in wanted.items():
            if not pipe.closed:
                self._epoll.register(pipe, events)
                self._by_file[pipe.fileno()] = child

    def listen(self, patience: float) -> None:
        """Wait up to `patience` seconds for news, and pass it on."""
        ready = self._epoll.poll(_EXIT_SECONDS if self._leaving else patience, _MOST_AT_ONCE)
        children = {self._by_file[file] for file, _ in ready} | self._leaving
        if time.monotonic() - self._swept > _SWEEP_SECONDS:
            # One can end while its own child, such as ssh's connection sharer, holds its pipes.
            self._swept, children, self._leaving = time.monotonic(), set(self._listeners), set()
        for child in children:
            if on_news := self._listeners.get(child):
                could_speak = child.can_speak
                child.update()
                if child.returncode is not None:
                    del self._listeners[child]
                    self._leaving.discard(child)
                elif could_speak and not child.can_speak:
                    self._leaving.add(child)
                on_news()

    def close(self) -> None:
        self._epoll.close()
