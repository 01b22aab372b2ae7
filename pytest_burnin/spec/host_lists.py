"""Host names, and lists of them such as `gpu[001-128]`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

MOST_SERVERS = 100_000

# It is safe as a word of any command, and as a folder's name.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_RANGES = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?", re.ASCII)
_LONGEST_LIST = 2**20


def expand(written: str) -> list[str]:
    """Raises `ValueError` for what is no host list, and before it expands a huge one."""
    if len(written) > _LONGEST_LIST:
        raise ValueError(f"a host list may have at most {_LONGEST_LIST:,} characters")
    patterns = re.findall(r"(?:\[[^\[\]]*\]|[^,])+", written)
    patterns = [pattern.strip() for pattern in patterns if pattern.strip()]
    if not patterns:
        raise ValueError("it names no host")
    if (count := sum(map(_count, patterns))) > MOST_SERVERS:
        raise ValueError(f"{written!r:.60} is {count:,} hosts; the limit is {MOST_SERVERS:,}")
    try:
        return [name for pattern in patterns for name in _names(pattern)]
    except NodeSetException as error:
        raise ValueError(f"{written!r:.60} is no host list: {error}") from None


def _count(pattern: str) -> int:
    groups = [[_RANGE.fullmatch(r.strip()) for r in g.split(",")] for g in _RANGES.findall(pattern)]
    if not _NAME.fullmatch(_RANGES.sub("0", pattern)) or not all(map(all, groups)):
        raise ValueError(
            f"{pattern!r:.60} is no host name; use letters, digits, '.', '-' and '_', "
            "or a list like gpu[001-004]"
        )
    return math.prod(
        sum(abs(int(r[2] or r[1]) - int(r[1])) + 1 for r in group if r) for group in groups
    )


def _names(pattern: str) -> Iterable[str]:
    if "[" not in pattern:
        return [pattern]
    return list(NodeSet(pattern.replace(" ", ""), resolver=RESOLVER_NOGROUP))


def fold(hosts: Iterable[str]) -> str:
    return str(NodeSet.fromlist(list(hosts), resolver=RESOLVER_NOGROUP))
