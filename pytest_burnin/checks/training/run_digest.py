"""A training run in about 200 characters, from which to tell roughly where two runs parted."""

from __future__ import annotations

import base64
import hashlib
import math
from collections.abc import Sequence

_STRETCHES = 64
_MARK_LENGTH = 2  # 12 bits, so once in 4,096 the stretch named is one too late


def _marked_steps(steps: int) -> list[int]:
    """Closer together at the start, where a unit that is always wrong shows."""
    stride = math.ceil(steps / _STRETCHES)
    early = (2**power for power in range(stride.bit_length()))
    return sorted({*early, *range(stride, steps, stride), steps})


def ballot_of(digests: Sequence[str]) -> str:
    """A short mark of all that came before each marked step, and a strong hash of the whole."""
    so_far, marks, done = hashlib.sha256(), "", 0
    for step in _marked_steps(len(digests)):
        so_far.update("".join(digests[done:step]).encode())
        marks += base64.b64encode(so_far.digest()).decode()[:_MARK_LENGTH]
        done = step
    return f"{len(digests)} {marks} {so_far.hexdigest()[:32]}"


def where_they_part(one: str, other: str) -> str:
    (steps, ours, _), (_, theirs, _) = one.split(), other.split()
    first = last = 0
    for place, step in enumerate(_marked_steps(int(steps))):
        first, last = last + 1, step
        mark = slice(place * _MARK_LENGTH, (place + 1) * _MARK_LENGTH)
        if ours[mark] != theirs[mark]:
            break
    return f"first at step {last:,}" if first == last else f"first in steps {first:,} to {last:,}"
