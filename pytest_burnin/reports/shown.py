"""A run's evidence as it may be shown: in Allure, on the dashboard or in a bundle."""

from __future__ import annotations

import re
from pathlib import Path

from pytest_burnin.reports.messages import REPRO_SCRIPT
from pytest_burnin.reports.repro import without_what_is_private
from pytest_burnin.results.evidence import link_or_copy
from pytest_burnin.results.secrets import Scrubber, without_own_options

_QUOTES_THE_LAUNCHER = re.compile(r"(failure|output|worker-and-launcher)(-\d+)?\.(txt|log)")


def shown_content(file: Path, scrubber: Scrubber) -> bytes:
    content = file.read_bytes()
    if file.name == REPRO_SCRIPT:
        content = without_what_is_private(content.decode(errors="replace"), file).encode()
    elif _QUOTES_THE_LAUNCHER.fullmatch(file.name):
        return scrubber.said(without_own_options(content.decode(errors="replace"))).encode()
    return scrubber.content(content)


def attach(file: Path, destination: Path, scrubber: Scrubber) -> bool:
    """False if there is no such file. Most are linked, since a fleet's evidence is large."""
    if file.name != REPRO_SCRIPT and not _QUOTES_THE_LAUNCHER.fullmatch(file.name):
        return link_or_copy(file, destination)
    try:
        content = shown_content(file, scrubber)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False
    destination.write_bytes(content)
    return True
