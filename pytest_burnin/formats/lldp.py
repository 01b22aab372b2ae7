"""`lldpctl -f json`, `json0` or `keyvalue`: who is at the other end of each interface."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

# The name of a VLAN interface has a dot in it.
_LINE = re.compile(r"lldp\.(\S+?)\.(via|(?:chassis|port)\.[\w.-]+)=(.*)")


class Neighbour(NamedTuple):
    interface: str  # ours
    device: str | None  # None: it sends no name
    port: str | None


def parse(text: str) -> list[Neighbour]:
    """Empty if there are none, or if this is not lldpctl's output. Neither proves anything."""
    if not (start := re.search(r"^\{", text, re.MULTILINE)):
        return list(_from_lines(text))
    try:
        return list(_from_json(json.JSONDecoder().raw_decode(text, start.start())[0]))
    except (ValueError, AttributeError, TypeError, RecursionError):
        return []


def _from_lines(text: str) -> Iterator[Neighbour]:
    records: list[tuple[str, dict[str, str]]] = []
    for match in filter(None, map(_LINE.fullmatch, map(str.strip, text.splitlines()))):
        interface, key, value = match.groups()
        if key == "via" or not records or records[-1][0] != interface:
            records.append((interface, {}))
        records[-1][1].setdefault(key, value)
    for interface, fields in records:
        ids = {key.removeprefix("port."): value for key, value in fields.items()}
        yield Neighbour(interface, fields.get("chassis.name") or None, _port(ids))


def _port(ids: dict[str, Any]) -> str | None:
    """A port that goes by a MAC address or an index has its name in the description."""
    return ids.get("ifname") or ids.get("descr") or ids.get("local") or None


def _each(value: Any) -> list[Any]:
    """`json` writes one of anything bare and several as a list; `json0` always writes a list."""
    return value if isinstance(value, list) else [value] if value else []


def _text(value: Any) -> str | None:
    first = next(iter(_each(value)), None)
    return first.get("value") if isinstance(first, dict) else first


def _named(item: dict[str, Any], bare_has: str) -> tuple[str | None, dict[str, Any]]:
    """`json` makes a thing's name its key, if it has a name."""
    if bare_has in item or len(item) != 1:
        return _text(item.get("name")), item
    return next(iter(item.items()))


def _from_json(document: dict[str, Any]) -> Iterator[Neighbour]:
    for item in (i for lldp in _each(document.get("lldp")) for i in _each(lldp.get("interface"))):
        interface, body = _named(item, "via")
        for chassis, port in zip(_each(body.get("chassis")), _each(body.get("port")), strict=False):
            ids = {each.get("type"): each.get("value") for each in _each(port.get("id"))}
            ids["descr"] = _text(port.get("descr"))
            if interface:
                yield Neighbour(interface, _named(chassis, "id")[0], _port(ids))
