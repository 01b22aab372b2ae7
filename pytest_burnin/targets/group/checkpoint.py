"""What the worker of a rack or cluster leaves for the next one, and for a resumed run."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from pytest_burnin.results.plain import fields_of


def notes_prefix(name: str) -> str:
    """Of the keys under which a group's notes lie among its servers' histories."""
    return f"{name} notes: "


class Notes(dict[str, Any]):
    """Values are JSON."""

    def __init__(
        self, name: str, histories: Mapping[str, str], remember: Callable[[str, str], None]
    ) -> None:
        self._prefix, self._remember = notes_prefix(name), remember
        self._saved = {
            key.removeprefix(self._prefix): text
            for key, text in histories.items()
            if key.startswith(self._prefix)
        }
        super().__init__((key, json.loads(text)) for key, text in self._saved.items())

    def save(self) -> None:
        for key, value in self.items():
            self.leave(key, value)

    def leave(self, key: str, value: Any) -> None:
        """For later workers alone: at once, and from any thread."""
        if (text := json.dumps(value, default=fields_of)) != self._saved.get(key):
            self._saved[key] = text
            self._remember(self._prefix + key, text)
