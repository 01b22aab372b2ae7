"""The pytest commands that the runner starts. They outlive it, so its death loses nothing."""

from __future__ import annotations

import contextlib
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from pytest_burnin.campaign.runner.schedule import Job
from pytest_burnin.launch.child import Stopwatch
from pytest_burnin.launch.launcher import PAGING_SECRETS
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.ledger.locks import QUIET_SECONDS
from pytest_burnin.plugin.head.outputs import names_for_a_run
from pytest_burnin.results.numbers import duration
from pytest_burnin.spec.errors import SpecError

MOST_PLANNING_SECONDS = 1800.0

_LOG_TAIL_BYTES = 4000
_LONGEST_ARGUMENT = 100_000  # Linux allows 128 KiB


def as_typed(path: Path) -> str:
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


class PytestProcess:
    def __init__(self, ledger: Ledger, job: Job, terms: Sequence[str]) -> None:
        """`terms` are the options that every new run of the campaign takes."""
        self.job, self._ledger = job, ledger
        self._age, self._never_began = Stopwatch(), False
        resumed = ledger.campaign.runs[job.number] if job.kind == "resume" else None
        self._ended_before = resumed and resumed.ended
        try:
            self.folder = ledger.folder_of(resumed) if resumed else self._new_folder()
            where = f"--burnin-{'resume' if resumed else 'out'}={as_typed(self.folder)}"
            words = [*map(self._within_the_limit, job.selection), *terms]
            words += [f"--burnin-ledger={as_typed(ledger.path)}", where]
            self._process = self._start(words)
        except OSError as error:
            raise SpecError(str(error.filename), f"cannot start a run: {error.strerror}") from None

    @property
    def log(self) -> Path:
        return Path(f"{self.folder}.log")

    def _new_folder(self) -> Path:
        """Its name is claimed through the log, since pytest makes the folder."""
        names = names_for_a_run(self.job.level)
        (parent := self._ledger.beside("runs")).mkdir(exist_ok=True)
        while True:
            folder = parent / next(names)
            with contextlib.suppress(FileExistsError):
                Path(f"{folder}.log").touch(exist_ok=False)
                return folder

    def _within_the_limit(self, word: str) -> str:
        """Thousands of names that do not fold go into a file, which pytest reads."""
        if len(word) <= _LONGEST_ARGUMENT:
            return word
        (file := Path(f"{self.folder}.hosts")).write_text(f"{word}\n")
        return f"@{as_typed(file)}"

    def _start(self, words: list[str]) -> subprocess.Popen[bytes]:
        env = {name: value for name, value in os.environ.items() if name not in PAGING_SECRETS}
        cache = shlex.quote(f"-ocache_dir={self._ledger.beside('runs').absolute()}/.pytest_cache")
        # In place of the user's, where a -k or -x for other tests would leave servers incomplete.
        env |= {"PYTHONUNBUFFERED": "1", "PYTEST_ADDOPTS": cache}
        with self.log.open("ab", buffering=0) as log:
            log.write(os.fsencode(f"$ pytest {shlex.join(words)}\n"))
            self._log_from = log.tell()
            return subprocess.Popen(
                [sys.executable, "-m", "pytest", *words],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=env,
                start_new_session=True,
            )

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    @property
    def has_claimed(self) -> bool:
        """Whether the ledger, as last read, shows that the run has claimed its servers."""
        runs = self._ledger.campaign.runs
        if self.job.kind == "resume":
            return runs[self.job.number].ended != self._ended_before
        stored = self._ledger.as_stored(self.folder)
        return any(run.folder == stored for run in reversed(runs.values()))

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_slow_to_begin(self) -> bool:
        return self._still_plans_after(QUIET_SECONDS)

    def _still_plans_after(self, seconds: float) -> bool:
        return self._age.seconds() > seconds and self.exit_code is None and not self.has_claimed

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def end_if_it_never_begins(self) -> None:
        """No other run is started while one is being planned. It has put no load on anything."""
        if self._still_plans_after(MOST_PLANNING_SECONDS):
            self._never_began = True
            self._process.kill()

    def complaint(self) -> str:
        """Why pytest ended without starting a run."""
        if self._never_began:
            waited = duration(MOST_PLANNING_SECONDS)
            return f"pytest had not begun after {waited}; see {as_typed(self.log)}"
        with contextlib.suppress(OSError), self.log.open("rb") as log:
            log.seek(max(self._log_from, self.log.stat().st_size - _LOG_TAIL_BYTES))
            said = log.read().decode(errors="replace").strip()
            _, marked, error = said.partition("ERROR: ")
            if said := error if marked else "\n".join(said.splitlines()[-6:]):
                return said
        return f"pytest ended with {self.exit_code}, and said nothing"
