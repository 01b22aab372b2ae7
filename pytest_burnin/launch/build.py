"""Tells whether two machines have the same code, which a version number alone does not."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

from pytest_burnin import __version__

_PACKAGE = Path(__file__).resolve().parent.parent


@functools.cache
def build() -> str:
    """As in `0.1.0 (build 3f9a1c20)`, alike for a wheel and the checkout that it was made from."""
    files = {path.relative_to(_PACKAGE): path for path in _PACKAGE.rglob("*.py")}
    if not (_PACKAGE / "suites").is_dir():
        files |= {p.relative_to(_PACKAGE.parent): p for p in _PACKAGE.parent.glob("suites/**/*.py")}
    digest = hashlib.sha256()
    for name in sorted(files):
        if not name.name.startswith("."):  # an editor's
            digest.update(f"{name}\0".encode() + files[name].read_bytes())
    return f"{__version__} (build {digest.hexdigest()[:8]})"


def other_build(theirs: str, ours: str) -> str:
    return f"it has pytest-burnin {theirs}; install {ours}, as on the head"
