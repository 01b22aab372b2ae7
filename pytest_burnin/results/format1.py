"""Gives stored records of format 1 the fields that it held only within a sentence.

No stored row is ever changed, so this is done as each is read. `Part.read` takes its labels.
"""

from __future__ import annotations

import re
from typing import Any

Stored = dict[str, Any]

_FRU = re.compile(r"power supply (.+?) was lost|fan (.+?) has failed")


def finding(stored: Stored) -> None:
    """Or a ticket's failure."""
    if "fru" not in stored and stored["signature"] in ("rack.supplies", "rack.fans"):
        named = _FRU.search(stored["message"])
        stored["fru"] = named[1] or named[2] if named else ""


def result(stored: Stored) -> Stored:
    if "skipped_itself" not in stored:
        stored["skipped_itself"] = stored["reason"].startswith("skipped: ")
        for each in stored["findings"]:
            finding(each)
    return stored


def error(stored: Stored) -> Stored:
    """Why some servers could not be judged."""
    stored.setdefault("signature", stored["why"].partition(":")[0])
    return stored
