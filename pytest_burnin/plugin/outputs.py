"""Where a run's reports go."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import time
from pathlib import Path

import pytest

from pytest_burnin.reports.files import write_reports
from pytest_burnin.results.journal import read_journal
from pytest_burnin.results.run import Run

DEFAULT_PARENT = "burnin-results"


class Outputs:
    """Takes --junitxml and --alluredir for itself, so that they get the same reports."""

    def __init__(self, config: pytest.Config) -> None:
        self._here = config.invocation_params.dir
        self._chosen = self._path(config.option.burnin_out)
        self._junit = self._path(getattr(config.option, "xmlpath", None))
        self._allure = self._path(getattr(config.option, "allure_report_dir", None))
        self._clean_allure = getattr(config.option, "clean_alluredir", False)
        config.option.xmlpath = config.option.allure_report_dir = None

    def _path(self, written: str | None) -> Path | None:
        if not written:
            return None
        return Path(os.path.abspath(self._here / os.path.expanduser(os.path.expandvars(written))))

    def create(self, level: str) -> Path:
        """Make the run's folder, and find out now if a report could not be written later."""
        try:
            if self._chosen and self._chosen.exists() and any(self._chosen.iterdir()):
                raise pytest.UsageError(
                    f"--burnin-out: {self._chosen} is not empty, and results are never "
                    "overwritten; name a new folder"
                )
            if self._allure and self._clean_allure:
                for pattern in ("*-result.json", "*-container.json", "*-attachment*"):
                    for stale in self._allure.glob(pattern):
                        stale.unlink()
            folder = self._chosen or self._new_folder(level)
            for wanted in (self._junit and self._junit.parent, self._allure, folder):
                if wanted:
                    wanted.mkdir(parents=True, exist_ok=True)
                    if not os.access(wanted, os.W_OK):
                        raise PermissionError(0, "permission denied", str(wanted))
            if self._junit and self._junit.is_dir():
                raise pytest.UsageError(f"--junitxml must be a file, but {self._junit} is a folder")
        except OSError as error:
            raise pytest.UsageError(
                f"cannot write reports to {error.filename}: {error.strerror}"
            ) from None
        return folder

    def _new_folder(self, level: str) -> Path:
        name = f"{level}-{time.strftime('%Y%m%d-%H%M%S')}"
        names = itertools.chain([name], (f"{name}-{count}" for count in itertools.count(2)))
        while True:
            folder = self._here / DEFAULT_PARENT / next(names)
            folder.parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                return folder

    def write(self, folder: Path) -> Run:
        run = read_journal(folder)
        write_reports(run, folder)
        if self._junit and self._junit != folder / "junit.xml":
            shutil.copyfile(folder / "junit.xml", self._junit)
        if self._allure and self._allure != folder / "allure-results":
            shutil.copytree(folder / "allure-results", self._allure, dirs_exist_ok=True)
        return run
