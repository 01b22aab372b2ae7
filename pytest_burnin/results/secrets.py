"""Keeps passwords and the launcher's words out of what is shown, should one have been printed."""

from __future__ import annotations

import contextlib
import gzip
import io
import os
import re
import shlex
import zlib
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from pytest_burnin.results.printable import printable

# A sheet also has passwords and prices, under names that cannot be guessed. So reports show only
# these attributes, and those that the inventory lists.
AROUND_A_RACK = ("site", "datacenter", "data_center", "building", "hall", "room", "row")
POSITIONS = ("position", "rack_position", "rack_unit", "u", "ru", "elevation", "slot", "tray")
OF_THE_DELIVERY = ("serial", "asset_tag", "vendor", "model", "sku", "pallet", "lot", "batch")
KNOWN = frozenset((*AROUND_A_RACK, "rack", *POSITIONS, "feed", "leaf", *OF_THE_DELIVERY))


def shown(attributes: Mapping[str, str], listed: Container[str]) -> dict[str, str]:
    return {name: value for name, value in attributes.items() if name in KNOWN or name in listed}


def listed_in(servers: Iterable[Mapping[str, str]]) -> list[str]:
    """Stored beside the attributes, since the first release stored every column of a sheet."""
    return sorted({name for attributes in servers for name in attributes} - KNOWN)


STRUCK = "[secret]"
# In a run's folder, and for its owner alone.
INVENTORY_FILE, OPTIONS_FILE = "inventory.yaml", "options.txt"

_SHORTEST = 4  # less would strike out half of every log
_SHORTEST_OF_A_SUSPECT = 12  # of a variable that only its name makes suspect
_MOST_BYTES = 2**30
_SUSPECT_VARIABLE = re.compile(
    r"passw|passphrase|(bmc|ipmi|root|admin|ssh)_?pass|(^|_)pwd?$|^sshpass$"
    r"|secret|token|credential|community|api_?key|_jwt$",
    re.I,
)
_IN_EVERY_LOG = ("root", "pytest", "burnin", "python", "python3")
_FLAG = re.compile(r"--[a-z-]+|-\w")
_IN_PLAIN_SIGHT = re.compile(
    rb"(://[^\s/:@]{1,200}:)[^\s/@]{1,200}(?=@)"
    rb"|((?:password|passwd|secret|token|api_key)=)[^\s'\",&;]+"
    rb"|(Authorization: (?:Basic|Bearer) |X-Auth-Token: )\S+",
    re.I,
)
# In a repro's command or script, the user's options lie between these two of ours.
_OPTIONS_OF_A_REPRO = re.compile(
    r"(--burnin-seed=-?\d+ )(?!['\\\s]*--burnin-profile=)(.+?)(\s[\\\s]*'?--burnin-profile=)", re.S
)
_HOLDS_NO_VALUE_OF_THEIRS = re.compile(
    r"--[\w-]+|-\w|(-p|@|--rootdir=|--import-mode=|--burnin-gpus=).*", re.S
)


def without_own_options(text: str) -> str:
    """The first release wrote their values into every repro, and not into a private file."""
    return _OPTIONS_OF_A_REPRO.sub(lambda its: its[1] + _struck_options(its[2]) + its[3], text)


@lru_cache(maxsize=64)
def _struck_options(options: str) -> str:
    try:
        words = shlex.split(options)
    except ValueError:
        return STRUCK
    return options if (struck := without_values(words)) == words else shlex.join(struck)


def without_values(options: Sequence[str]) -> list[str]:
    """The user's own pytest options, with only their names, to show what must be filled in."""
    return [
        word
        if before == "-c" or _HOLDS_NO_VALUE_OF_THEIRS.fullmatch(word)
        else "".join(re.findall(r"^-[-o][\w.-]+=", word)) + STRUCK
        for before, word in zip(["", *options], options, strict=False)
    ]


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
        if _SUSPECT_VARIABLE.search(name)
        and len(value) >= _SHORTEST_OF_A_SUSPECT
        and value[0] != "/"
    }
    return {secret for secret in found if len(secret) >= _SHORTEST}


def words_of(inventory: Mapping[str, Any]) -> set[str]:
    """The words of the launcher's and the switches' commands, except the path of Python."""
    launcher = inventory.get("launcher")
    launcher = launcher if isinstance(launcher, dict) else {}
    commands = [launcher.get("command"), launcher.get("privileged")]
    commands += [login.get("command") for login in _logins(inventory)]
    commands.append(["ssh", *(launcher.get("options") or ())])
    public = re.findall(r"[\w.-]+", python := str(launcher.get("python")))
    return {word for each in commands for word in words_in(each or ())} - {python, *public}


def words_in(command: Sequence[str]) -> set[str]:
    """Any word may be a token, and a program that fails may print it whole or in part."""
    found = set()
    for at, word in enumerate(command):
        if at or "=" in word:  # the first names the program
            values = [value for part in (word, *word.split()) for value in _values_in(part)]
            found |= {*values, *re.split(r"\{\w+\}|[\s=:@,;&?'\"]", word)}
    found -= {*_IN_EVERY_LOG, "{host}", "{switch}"}
    return {word for word in found if len(word) >= _SHORTEST and not _FLAG.fullmatch(word)}


def _values_in(word: str) -> list[str]:
    return [word, word.partition("=")[2], word[2:] if re.match(r"-\w", word) else ""]


def inventory_of_run(folder: Path) -> dict[str, Any]:
    """As plain data, less its servers; empty if the run had none, or it cannot be read."""
    import yaml  # the agent starts without it

    try:
        if (file := folder / INVENTORY_FILE).is_symlink():
            return {}
        written = yaml.safe_load(re.sub(rb"(?m)^servers:\n([- ].*\n)*", b"", file.read_bytes()))
    except (OSError, yaml.YAMLError):
        return {}
    return written if isinstance(written, dict) else {}


def _logins(inventory: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    for key in ("bmc", "feeds", "switches"):
        written = inventory.get(key)
        logins = written if isinstance(written, list) else [written]
        yield from (login for login in logins if isinstance(login, dict))


class Scrubber:
    def __init__(self, secrets: Iterable[str], words: Collection[str] = ()) -> None:
        """Most of a command's `words` are harmless, so they are struck only from what it `said`."""
        known = _any_of(secrets).encode(errors="replace")
        self._known = re.compile(known) if known else None
        # A word that is part of a longer one stays, unless it is too long to be there by chance.
        whole = rf"(?<![^\W_])(?:{_any_of(words)})(?![^\W_])"
        long = _any_of(word for word in words if len(word) >= _SHORTEST_OF_A_SUSPECT)
        self._words = re.compile(f"{whole}|{long}" if long else whole) if any(words) else None

    def said(self, text: str) -> str:
        text = self._strike(text.encode(errors="replace")).decode(errors="replace")
        return self._words.sub(STRUCK, text) if self._words else text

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


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))


def _unpacked(content: bytes) -> bytes:
    """As much as can be read: a script that was stopped leaves half a file."""
    plain = bytearray()
    with contextlib.suppress(EOFError, OSError, zlib.error):
        file = gzip.GzipFile(fileobj=io.BytesIO(content))
        while len(plain) < _MOST_BYTES and (chunk := file.read1(2**16)):
            plain += chunk
    return bytes(plain)
