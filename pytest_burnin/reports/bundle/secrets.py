"""Keeps passwords out of what leaves the site, should a check have printed one."""

from __future__ import annotations

import contextlib
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pytest_burnin.reports.text import printable
from pytest_burnin.spec.facility import SECRET_NAME

STRUCK = "[secret]"

_SHORTEST = 4  # less would strike out half of every log
_SHORTEST_OF_A_STRANGER = 12  # of a variable that only its name makes suspect
_MOST_BYTES = 2**30
_IN_PLAIN_SIGHT = re.compile(
    rb"(://[^\s/:@]{1,200}:)[^\s/@]{1,200}(?=@)"
    rb"|((?:password|passwd|secret|token|api_key)=)[^\s'\",&;]+"
    rb"|(Authorization: (?:Basic|Bearer) |X-Auth-Token: )\S+",
    re.I,
)


def secrets_of(inventory: Mapping[str, Any]) -> set[str]:
    """`inventory` is as a run wrote it down."""
    found = set()
    for login in _logins(inventory):
        found.add(os.environ.get(str(login.get("password_env")), ""))
        with contextlib.suppress(OSError, ValueError):
            if (file := Path(str(login.get("password_file", "")))).is_file():
                found.add(file.read_text().strip())
    found |= {
        value
        for name, value in os.environ.items()
        if SECRET_NAME.search(name) and len(value) >= _SHORTEST_OF_A_STRANGER and value[0] != "/"
    }
    return {secret for secret in found if len(secret) >= _SHORTEST}


def _logins(inventory: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    for key in ("bmc", "feeds", "switches"):
        written = inventory.get(key)
        logins = written if isinstance(written, list) else [written]
        yield from (login for login in logins if isinstance(login, dict))


class Scrubber:
    def __init__(self, secrets: Iterable[str]) -> None:
        longest_first = sorted(secrets, key=len, reverse=True)
        words = [re.escape(secret.encode(errors="replace")) for secret in longest_first]
        self._known = re.compile(b"|".join(words)) if words else None

    def content(self, content: bytes) -> bytes:
        """The same bytes, unless they hold a secret."""
        if not content.startswith(b"\x1f\x8b"):
            return self._strike(content)
        plain = _unpacked(content)
        return content if (struck := self._strike(plain)) == plain else gzip.compress(struck, 6)

    def data(self, value: Any) -> Any:
        """Every text in it, which also becomes printable."""
        if isinstance(value, str):
            return printable(self._strike(value.encode(errors="replace")).decode(errors="replace"))
        if isinstance(value, dict):
            return {key: self.data(each) for key, each in value.items()}
        return list(map(self.data, value)) if isinstance(value, list | tuple) else value

    def _strike(self, content: bytes) -> bytes:
        if self._known:
            content = self._known.sub(STRUCK.encode(), content)
        return _IN_PLAIN_SIGHT.sub(rb"\1\2\3" + STRUCK.encode(), content)


def _unpacked(content: bytes) -> bytes:
    """As much as can be read: a script that was stopped leaves half a file."""
    plain = bytearray()
    with contextlib.suppress(EOFError, OSError, zlib.error):
        file = gzip.GzipFile(fileobj=io.BytesIO(content))
        while len(plain) < _MOST_BYTES and (chunk := file.read1(2**16)):
            plain += chunk
    return bytes(plain)
