"""`ibstat`."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from pytest_burnin.formats.parser import MOST_KEPT, Parser, excerpt

_ADAPTER = re.compile(r"\bCA:? '([^']{1,64})'")
_FIELD = re.compile(
    r"\b(Number of ports|Physical state|State|Rate|Link layer|Port \d{1,3}): ?\s{0,9}([\w.]{0,30})"
)
_STATES = ("Down", "Initializing", "Armed", "Active")


@dataclass
class Adapter:
    name: str
    port_count: str | None = None
    ports: dict[str, dict[str, str]] = field(default_factory=dict)  # each port's fields, by name

    def set(self, name: str, value: str) -> None:
        if name == "Number of ports":
            self.port_count = value
        elif name.startswith("Port "):
            self.ports.setdefault(name.lower(), {})
        elif value and self.ports:
            next(reversed(self.ports.values())).setdefault(name, value)

    @property
    def whole(self) -> bool:
        counted = self.port_count in (None, str(len(self.ports)))
        read = all({"State", "Rate", "Link layer"} <= port.keys() for port in self.ports.values())
        return counted and read and bool(self.ports)


class Ibstat(Parser):
    kind = "ibstat"
    cues = ("CA '", "CA: '", "ibpanic")

    def __init__(self) -> None:
        super().__init__()
        self.adapters: list[Adapter] = []
        self.aborted: str | None = None
        self.starts_midway = False
        self._by_host: dict[str, Adapter] = {}  # by what stands before each line

    def feed(self, line: str) -> None:
        if "ibpanic" in line:
            self.recognised, self.aborted = True, excerpt(line)
        elif match := _ADAPTER.search(line):
            self.recognised = True
            if len(self.adapters) < MOST_KEPT:
                self.adapters.append(Adapter(match[1]))
                self._by_host[line[: match.start()].strip()] = self.adapters[-1]
            else:
                self.aborted = "there are too many adapters to read"
        elif match := _FIELD.search(line):
            name, value = match.groups()
            if not self.adapters:
                self.starts_midway |= name in ("Physical state", "Link layer")
            elif name != "State" or value in _STATES:
                adapter = self._by_host.get(line[: match.start()].strip(), self.adapters[-1])
                adapter.set(name, value)

    def facts(self) -> dict[str, Any]:
        def active(adapter: Adapter) -> list[dict[str, str]]:
            return [port for port in adapter.ports.values() if port.get("State") == "Active"]

        rates = Counter(p["Rate"] for each in self.adapters for p in active(each) if "Rate" in p)
        return {
            "adapters": len(self.adapters),
            "adapters_not_active": [each.name for each in self.adapters if not active(each)],
            "active_ports_by_rate_gbit": dict(rates),
        }
