"""Why a launcher's command ended before the package had said a word."""

from __future__ import annotations

import re

UNREACHABLE = "server.unreachable"


def why_unreached(python: str, last_words: str) -> tuple[str, str]:
    """A signature and a sentence."""
    if "No module named" in last_words or (
        python in last_words and re.search("not found|No such", last_words)
    ):
        fix = "install the package there, or name its Python under the launcher's 'python'"
        return "setup.not_installed", f"{python} lacks pytest-burnin; {fix}"
    if last_words == "it printed nothing":
        return UNREACHABLE, "the launcher ended without a word; try its command by hand"
    return UNREACHABLE, last_words
