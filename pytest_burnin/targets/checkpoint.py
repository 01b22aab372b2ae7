"""What a worker leaves for the next one, and for a resumed run."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from pytest_burnin.results.plain import fields_of


def pack(value: Any) -> str:
    """The head holds a thousand of these, and journals each one many times."""
    return base64.b64encode(zlib.compress(json.dumps(value, default=fields_of).encode())).decode()


def unpack(packed: str) -> Any:
    # Format 1 kept notes as plain JSON, which never begins as zlib's header does in base64.
    return json.loads(zlib.decompress(base64.b64decode(packed)) if packed[0] == "e" else packed)


def notes_prefix(name: str) -> str:
    """Of the keys under which a group's notes lie among its servers' histories."""
    return f"{name} notes: "


class Notes(dict[str, Any]):
    """A group's JSON values. Those in the mapping may change in place until the next `save`."""

    def __init__(
        self, name: str, histories: Mapping[str, str], remember: Callable[[str, str], None]
    ) -> None:
        self._prefix, self._remember = notes_prefix(name), remember
        self._saved = {
            key.removeprefix(self._prefix): text
            for key, text in histories.items()
            if key.startswith(self._prefix)
        }
        super().__init__((key, unpack(text)) for key, text in self._saved.items())

    def save(self) -> None:
        for key, value in list(self.items()):
            self._write(key, value)

    def leave(self, key: str, value: Any) -> None:
        """Journal a value now, from any thread. Only `read` finds it, and not the mapping."""
        self.pop(key, None)
        self._write(key, value)

    def read(self, key: str, default: Any) -> Any:
        """A copy of what was last written, which `leave` alone can then change."""
        self.pop(key, None)
        return unpack(self._saved[key]) if key in self._saved else default

    def _write(self, key: str, value: Any) -> None:
        if (packed := pack(value)) != self._saved.get(key):
            self._saved[key] = packed
            self._remember(self._prefix + key, packed)
