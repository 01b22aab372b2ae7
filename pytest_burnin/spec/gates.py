"""Merges what markers and each profile file say about a gate."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from pytest_burnin.spec.errors import SpecError, likely_meant
from pytest_burnin.spec.layer import LIMIT_KEYS, GateLayer
from pytest_burnin.spec.profile import GateSpec


@dataclass(frozen=True)
class GateEntry:
    """One mention of a gate, or of all known gates that match a pattern."""

    name: str
    layer: GateLayer
    where: str
    lines: dict[str, str]  # `file:line` of each of its keys

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w*-]+(\.[\w*-]+)*", self.name, re.ASCII):
            raise SpecError(
                self.where, f"{self.name!r} is not a gate name; write one like nvme.read"
            )


def key_of(name: str) -> str:
    return name.rpartition(".")[2]


def is_pattern(name: str) -> bool:
    return "*" in name


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if fnmatchcase(name, pattern)]


def resolve(layers: Sequence[Sequence[GateEntry]]) -> dict[str, GateSpec]:
    """Later layers override earlier ones and, within a layer, a name overrides a pattern."""
    mentions: dict[str, list[GateEntry]] = {}
    for entries in layers:
        named = [entry for entry in entries if not is_pattern(entry.name)]
        for entry in named:
            mentions.setdefault(entry.name, [])
        for entry in entries:
            if is_pattern(entry.name):
                if not (names := matching(entry.name, mentions)):
                    fix = likely_meant(entry.name, mentions, "check its spelling")
                    raise SpecError(entry.where, f"{entry.name!r} matches no gate; {fix}")
                for name in names:
                    mentions[name].append(entry)
        for entry in named:
            mentions[entry.name].append(entry)
    return {name: _merge(name, entries, set(mentions)) for name, entries in mentions.items()}


def _merge(name: str, entries: list[GateEntry], all_names: set[str]) -> GateSpec:
    merged: dict[str, Any] = {}
    for entry in entries:
        given = {key: getattr(entry.layer, key) for key in entry.layer.model_fields_set}
        for key in ("unit", "level"):
            if key in given and merged.get(key) not in (None, given[key]):
                problem = f"wrong {key} {given[key]!r}: {name} has {key} {merged[key]!r}"
                also = f" and give limits in {merged[key]}" if key == "unit" else ""
                raise SpecError(entry.lines[key], f"{problem}; remove '{key}'{also}")
        unit = merged.get("unit") or given.get("unit")
        for key in ("min", "max", "healthy"):
            if given.get(key) is not None:
                given[key], written_unit = given[key]
                if unit and written_unit not in ("", unit):
                    raise SpecError(
                        entry.lines[key],
                        f"wrong unit {written_unit!r}: {name} is measured in {unit}; "
                        f"give '{key}' in {unit}",
                    )
        floor, was = (each.get("min") or 0 for each in (merged | given, merged))
        if not was <= floor <= (merged.get("healthy") or 0):
            given.setdefault("healthy", None)  # whoever sets such a floor expects another speed
        merged = {**merged, **given, **_standing(merged, given)}
        named = given.get("provisional") or ()
        if len(named) < len(LIMIT_KEYS) and set(named) - set(merged["provisional"] or ()):
            raise SpecError(
                entry.lines["provisional"],
                f"'provisional' names {', '.join(named)}; give that limit beside it",
            )
    _require_whole(name, merged, entries[-1].where, all_names)
    percent = merged.get("below_peers")
    return GateSpec(**{**merged, "below_peers": percent and f"{percent}%"})


def _standing(inherited: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Each limit's source, and which are provisional. Neither is inherited by a new number."""
    limits = [key for key in LIMIT_KEYS if {**inherited, **given}.get(key) is not None]
    new = [key for key in limits if key in given]
    spoken_of = new or limits
    sources, provisional = {}, []
    for key in limits:
        said = {} if key in new else dict(inherited)
        said.update(given if key in spoken_of else {})
        if source := (said.get("source") or {}).get(key):
            sources[key] = source
        if key in (said.get("provisional") or ()):
            provisional.append(key)
    return {"source": sources or None, "provisional": provisional or None}


def _require_whole(name: str, gate: dict[str, Any], where: str, all_names: set[str]) -> None:
    if not gate.get("level"):
        fix = likely_meant(
            name,
            all_names - {name},
            "a new gate needs a level, a unit and a check, whose file is listed under 'checks:'",
        )
        raise SpecError(where, f"unknown gate {name!r}; {fix}")
    if not gate.get("unit"):
        fix = likely_meant(name, all_names - {name}, "")
        hint = f"; or {fix}" if fix.startswith("did you mean") else ""
        raise SpecError(where, f"gate {name!r} is new, so it needs a unit and a limit{hint}")
    needs_a_limit = not gate.get("waived") and not gate.get("optional")
    if needs_a_limit and all(gate.get(key) is None for key in LIMIT_KEYS):
        raise SpecError(
            where, f"gate {name!r} has no limit; give it min, max or below_peers, or waive it"
        )
    low, high = gate.get("min"), gate.get("max")
    if (healthy := gate.get("healthy")) is not None and (healthy <= 0 or healthy < (low or 0)):
        raise SpecError(where, f"gate {name!r}: give 'healthy' above zero, and no lower than min")
    if low is not None and high is not None and low > high:
        raise SpecError(where, f"gate {name!r} can never hold: min {low:g} is above max {high:g}")
