"""Finds the shipped suites, in a wheel or in a checkout. Every pytest run imports this module."""

from __future__ import annotations

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent


def installed_suites() -> Path:
    in_wheel = _PACKAGE / "suites"
    return in_wheel if in_wheel.is_dir() else _PACKAGE.parent / "suites"


def suites_around(path: Path) -> Path | None:
    """The shipped `suites` folder that holds `path`. Another project's `suites` is not one."""
    for folder in (path, *path.parents):
        if folder.name == "suites" and any(
            (package / "plugin" / "entry.py").is_file()
            for package in (folder.parent / "pytest_burnin", folder.parent)
        ):
            return folder
    return None


def in_shipped_suites(argument: str, here: Path, root: Path) -> Path | None:
    """The file or folder of the shipped suites that a command-line argument means, if any."""
    written = argument.partition("::")[0]
    if "suites" not in written and "suites" not in here.parts:
        return None
    path = Path(os.path.abspath(here / written))
    if os.path.exists(path):
        return path.resolve() if suites_around(path.resolve()) else None
    # pytest prints ids relative to the current folder, so a pasted one may start at either.
    for base in (here, root):
        if path.is_relative_to(base / "suites"):
            installed = installed_suites() / path.relative_to(base / "suites")
            if installed.exists():
                return installed
    return None
