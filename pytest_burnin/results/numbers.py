"""Numbers as a technician would say them."""

from __future__ import annotations

import math
from collections.abc import Sequence

_SMALL_NUMBERS = ["no", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def number(value: float, digits: int = 3) -> str:
    """`digits` significant digits, all of the whole part, and no exponent unless it is tiny."""
    if abs(value) < 1e-5 or not math.isfinite(value):
        return f"{value:.{digits}g}"
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(value))))
    text = f"{value:.{decimals}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def number_apart_from(value: float, limit: float) -> str:
    """Enough digits that 599.7 does not read as missing a floor of 600 with 600."""
    digits = 3
    while digits < 17 and value != limit and number(value, digits) == number(limit, digits):
        digits += 1
    return number(value, digits)


def spelled(count: int) -> str:
    return _SMALL_NUMBERS[count] if count < len(_SMALL_NUMBERS) else str(count)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def at_most(most: int, lines: Sequence[str], hint: str = "") -> list[str]:
    more = len(lines) - most
    return [*lines[:most], f"and {more:,} more{hint}"] if more > 0 else list(lines)


def duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minute:02}m"
    return f"{minute}m{second:02}s" if minute else f"{second}s"


def brief_duration(seconds: float) -> str:
    return duration(seconds) if seconds >= 10 else f"{number(seconds, 2)}s"


def with_unit(amount: str, unit: str) -> str:
    return f"Gen{amount}" if unit == "Gen" else f"{amount} {unit}"


def size(byte_count: int) -> str:
    if byte_count >= 2**30:
        return f"{number(byte_count / 2**30)} GiB"
    return f"{number(byte_count / 2**20)} MiB"
