"""Reads the `burnin_needs` marker, with which a site's check declares its load."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated

import pytest
from pydantic import AfterValidator, BeforeValidator, Field, StrictBool

from pytest_burnin.loads import Load
from pytest_burnin.plugin.collection import parameter
from pytest_burnin.plugin.ordering import module_of
from pytest_burnin.spec.errors import SpecError
from pytest_burnin.spec.layer import LENGTHS, Length, Several, Strict, Text, validate
from pytest_burnin.spec.units import Seconds

MARKER = "burnin_needs"


def _for_every_length(written: object) -> object:
    return written if isinstance(written, dict) else dict.fromkeys(LENGTHS, written)


def _none_left_out(times: dict[Length, float]) -> dict[Length, float]:
    if missing := [length for length in LENGTHS if length not in times]:
        raise ValueError(f"give one for {missing[0]} too")
    return times


class _Needs(Strict):
    tools: Several[Text] = Field(default_factory=list)
    root: StrictBool = False
    time: Annotated[
        dict[Length, Seconds], BeforeValidator(_for_every_length), AfterValidator(_none_left_out)
    ] = Field(default_factory=dict)


def declared_by(checks: Iterable[pytest.Item]) -> list[Load]:
    """A marker on a function is a load for each of its tests. A module's or a class's is one."""
    marked: dict[tuple[object, int], tuple[pytest.Mark, list[pytest.Item]]] = {}
    for check in checks:
        for node, mark in check.iter_markers_with_node(MARKER):
            marked.setdefault((node, id(mark)), (mark, []))[1].append(check)
    return [_load(mark, its) for mark, its in marked.values()]


def states_its_time(check: pytest.Item) -> bool:
    return any("time" in mark.kwargs for mark in check.iter_markers(MARKER))


def _load(mark: pytest.Mark, checks: list[pytest.Item]) -> Load:
    where = f"{checks[0].path}:{(checks[0].location[1] or 0) + 1}"
    if mark.args:
        raise SpecError(where, f'{MARKER} takes keywords, as in {MARKER}(tools="fio", time="5m")')
    needs = validate(_Needs, mark.kwargs, lambda _: where)
    gates = [parameter(check, "gate") for check in checks]
    return Load(
        module_of(checks[0].nodeid),
        gates=tuple(dict.fromkeys(gates)) if all(gates) else (),
        seconds=lambda run: needs.time.get(run.length, 0),
        tools=tuple(needs.tools),
        root=needs.root,
    )
