"""Where each page and file lies, relative to the first screen."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from urllib.parse import quote

from pytest_burnin.dashboard.evidence import FOLDER

_PLAIN = re.compile(r"[a-z0-9][a-z0-9._-]{0,119}")
_ODD = re.compile(r"[^a-z0-9_-]+")


def slug(name: str) -> str:
    """Safe in a URL and as a file's name, and unlike that of any other name."""
    if _PLAIN.fullmatch(name):
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:12]
    return f"{_ODD.sub('-', name.lower()).strip('-')[:60]}~{digest}"


def named_by(wanted: str, names: Iterable[str]) -> str | None:
    return next((name for name in names if slug(name) == wanted), None)


class Links:
    is_live = True  # a server answers, so every check's evidence is within reach

    def server(self, host: str) -> str:
        return f"servers/{slug(host)}.html"

    def floor(self, attribute: str) -> str:
        return f"floor/{slug(attribute)}.html"

    def ticket(self, number: int) -> str:
        return f"tickets/{number}.html"

    def bundle(self, name: str) -> str:
        return f"bundles/{name}.zip"

    def evidence(self, run: int, path: str) -> str:
        return f"evidence/{run}/{_within(path)}"

    def plot(self, run: int, path: str) -> str:
        return f"plots/{run}/{_within(path)}"


def _within(path: str) -> str:
    return quote(path.removeprefix(f"{FOLDER}/"), errors="replace")
