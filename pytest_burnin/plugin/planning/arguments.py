"""The parts of the user's command line that a worker or a repro needs too."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pytest


class Shared(NamedTuple):
    plain: list[str]
    own: list[str]  # the user's options and settings, whose values may be secret


def shared_arguments(
    config: pytest.Config,
    typed: Sequence[str],
    conftest_options: Sequence[str],
    has_own_checks: bool,
) -> Shared:
    """What decides how checks are imported and configured, and nothing that selects or reports."""
    option, here = config.option, config.invocation_params.dir
    arguments = [f"-p{plugin}" for plugin in option.plugins]
    own = [f"-o{setting}" for setting in option.override_ini or () if not _is_ours(setting)]
    if option.inifilename or (config.inipath and has_own_checks):
        arguments += ["-c", os.path.relpath(config.inipath or "", here)]
    if option.rootdir:
        arguments.append(f"--rootdir={os.path.relpath(config.rootpath, here)}")
    if option.importmode != "prepend":
        arguments.append(f"--import-mode={option.importmode}")
    words = [each for word in typed for each in _expanded(word, here)]
    for word, following in itertools.pairwise([*words, "-"]):
        if word in conftest_options and word.startswith("-"):
            takes_it = not following.startswith("-") and following not in option.file_or_dir
            own += [word, following] if takes_it and "=" not in word else [word]
    return Shared(arguments, own)


def _expanded(word: str, here: Path) -> list[str]:
    """pytest has already read each file of arguments."""
    if not word.startswith("@"):
        return [word]
    lines = (here / word[1:]).read_text(errors="surrogateescape").splitlines()
    return [each for line in lines for each in _expanded(line, here)]


def _is_ours(setting: str) -> bool:
    return setting.startswith(("addopts=", "cache_dir="))


def worker_arguments(config: pytest.Config, shared: Sequence[str]) -> list[str]:
    option = config.option
    style = "short" if option.tbstyle in ("auto", "no") else option.tbstyle
    return [
        *shared,
        *(f"-W{rule}" for rule in option.pythonwarnings or ()),
        *(["--showlocals"] if option.showlocals else []),
        f"--tb={style}",
        "--color=no",
        "-oaddopts=",
    ]
