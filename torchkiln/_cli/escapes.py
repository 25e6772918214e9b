"""Keeps a terminal from reading text as escapes. Errors need this even where rich is not installed."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub("?", text)
