"""A bounded ring of checkpoints, in host memory or in a folder."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from pytest_burnin.training.ranks import Ranks
from pytest_burnin.training.records import FORMAT, CheckpointError, log

_NAME = re.compile(r"checkpoint-(\d+)-step-(\d+)\.pt")


class Entry(NamedTuple):
    serial: int  # a step may be saved twice, before and after a skip
    step: int


def write_atomically(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems cannot sync a folder
            os.fsync(folder)
    finally:
        os.close(folder)


class Ring:
    """In host memory. Every rank calls each method, and holds the same entries."""

    def __init__(self, size: int, ranks: Ranks) -> None:
        self.entries: list[Entry] = []
        self._size, self._ranks, self._serial = size, ranks, 0
        self._states: dict[Entry, dict[str, Any]] = {}

    def add(self, step: int, copy: Callable[[], dict[str, Any]], *, alone: bool) -> None:
        """`alone` drops the others, when a replay from them could not lead here."""
        self.settle()
        with self._ranks.together("take a checkpoint"):
            state = copy()
        entry, self._serial = Entry(self._serial, step), self._serial + 1
        self.entries = [entry] if alone else [*self.entries, entry][-self._size :]
        self._put(entry, state)

    def go_back(self, entry: Entry, apply: Callable[[dict[str, Any]], None]) -> None:
        """Apply a checkpoint and drop the later ones, which may hold the damage."""
        self.settle()
        with self._ranks.together(f"restore the checkpoint of step {entry.step}"):
            apply(self._get(entry))
        self.entries = self.entries[: self.entries.index(entry) + 1]
        self.settle()

    def resume(self, apply: Callable[[dict[str, Any]], None]) -> bool:
        return False

    def settle(self) -> None:
        """Finish any writing, and free what has left the ring."""
        self._states = {entry: self._states[entry] for entry in self.entries}

    def _put(self, entry: Entry, state: dict[str, Any]) -> None:
        self._states[entry] = state
        self.settle()

    def _get(self, entry: Entry) -> dict[str, Any]:
        return self._states[entry]


class DiskRing(Ring):
    """Written while training goes on. No file goes until every rank has its successor."""

    def __init__(self, size: int, ranks: Ranks, folder: Path) -> None:
        super().__init__(size, ranks)
        self._folder = folder
        self._writing: Future[None] | None = None
        self._settled: list[Entry] = []
        with ranks.together(f"use the folder {folder}"):
            folder.mkdir(parents=True, exist_ok=True)

    def _path(self, entry: Entry) -> Path:
        return self._folder / f"checkpoint-{entry.serial:06}-step-{entry.step}.pt"

    def _on_disk(self) -> set[Entry]:
        names = (_NAME.fullmatch(path.name) for path in self._folder.iterdir())
        return {Entry(int(name[1]), int(name[2])) for name in names if name}

    def _put(self, entry: Entry, state: dict[str, Any]) -> None:
        whole = {"format": FORMAT, "ranks": self._ranks.size, "state": state}
        whole["ring"] = [tuple(kept) for kept in self.entries]
        writer = ThreadPoolExecutor(1, "spike-guard")
        self._writing = writer.submit(self._write, self._path(entry), whole)
        writer.shutdown(wait=False)

    def _write(self, path: Path, whole: dict[str, Any]) -> None:
        def write(file: IO[bytes]) -> None:
            try:
                torch.save(whole, file)
            except RuntimeError as error:
                # Torch buries "No space left on device" under a failure to close its archive.
                raise (error.__context__ or error) from None
            file.flush()
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
                raise TypeError(
                    f"the state holds {', '.join(unsafe)}, and loading that could run code. "
                    "Use plain data, or allow it with torch.serialization.add_safe_globals"
                )

        write_atomically(path, write)

    def settle(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            try:
                with self._ranks.together(f"write a checkpoint in {self._folder.parent}"):
                    writing.result()
            except CheckpointError:
                self.entries = self._settled
                raise
        self._settled = list(self.entries)
        # Newest first, so that a kill here leaves nothing that a rewind has disowned on top.
        for entry in sorted(self._on_disk() - set(self.entries), reverse=True):
            self._path(entry).unlink(missing_ok=True)

    def _read(self, entry: Entry) -> dict[str, Any]:
        whole: dict[str, Any] = torch.load(self._path(entry), "cpu", weights_only=True)
        return whole

    def _get(self, entry: Entry) -> dict[str, Any]:
        state: dict[str, Any] = self._read(entry)["state"]
        return state

    def resume(self, apply: Callable[[dict[str, Any]], None]) -> bool:
        """Apply the newest checkpoint that every rank can read."""
        for partial in self._folder.glob("checkpoint-*.partial"):
            partial.unlink()
        held = self._ranks.gather(self._on_disk())
        common, anywhere = set.intersection(*held), set.union(*held)
        self._serial = max((entry.serial + 1 for entry in anywhere), default=0)
        if not common and all(entry.step == 0 for entry in anywhere):
            return False
        problem = "no checkpoint is there for every rank; has the number of ranks changed?"
        for entry in sorted(common, reverse=True):
            try:
                with self._ranks.together(f"read {self._path(entry).name}"):
                    whole = self._read(entry)
            except CheckpointError as error:
                problem = str(error)
                log.warning("SpikeGuard %s", problem)
                continue
            with self._ranks.together(f"resume from {self._folder.parent}"):
                if whole.get("format") != FORMAT:
                    raise ValueError(f"its format is {whole.get('format')}, and not {FORMAT}")
                if whole["ranks"] != self._ranks.size:
                    raise ValueError(f"{whole['ranks']} ranks wrote it, not {self._ranks.size}")
                apply(whole["state"])
            self.entries = [Entry(*kept) for kept in whole["ring"] if kept in common]
            return True
        raise CheckpointError(f"could not resume from {self._folder.parent}: {problem}")
