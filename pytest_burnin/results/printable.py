"""Text as it was saved, and text that is safe to print."""

from __future__ import annotations

import codecs
import re

NO_OUTPUT = "it printed nothing"  # in place of a silent process's last line
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def marked_encoding(start: bytes) -> str | None:
    """The codec that a file's byte-order mark names. It drops the mark."""
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig" if start.startswith(codecs.BOM_UTF8) else None


def printable(text: str) -> str:
    """Text from hardware must not steer a terminal or break an XML file."""
    if text.isprintable():
        return text
    text = _COLOUR.sub("", text).replace("\r\n", "\n")
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
