"""Keeping a report free of anything that would say whose machine made it."""

import getpass
import re
import socket
import traceback
from contextlib import suppress
from typing import Any

_FREE_TEXT = ("reason", "warnings")
_FROM_A_PATH_ON = re.compile(r"""[^\s'"(]*(?:\\|(?<!\bGB)/).*""", re.DOTALL)
_IDENTIFIERS = re.compile(r"[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}|\S+@\S+|\b\d+(?:\.\d+){3}\b", re.IGNORECASE)
_FRAMES_KEPT = 6


def anonymous(facts: Any, is_free_text: bool = False) -> Any:
    """Scrubs the text that libraries and the system may have written. The rest is numbers and our own names."""
    if isinstance(facts, dict):
        return {key: anonymous(value, key in _FREE_TEXT) for key, value in facts.items()}
    if isinstance(facts, list | tuple):
        return [anonymous(value, is_free_text) for value in facts]
    return _scrubbed(facts) if is_free_text and isinstance(facts, str) else facts


def frames(error: BaseException) -> list[str]:
    """Where it was raised, by module and line, with no file's path."""
    walked = traceback.walk_tb(error.__traceback__)
    return [f"{frame.f_globals.get('__name__')}:{line}" for frame, line in walked][-_FRAMES_KEPT:]


def _scrubbed(text: str) -> str:
    # A path may hold spaces, so there is no telling where it ends.
    text = _IDENTIFIERS.sub("[removed]", _FROM_A_PATH_ON.sub("[removed]", text))
    names = [socket.gethostname(), socket.gethostname().partition(".")[0]]
    with suppress(OSError, KeyError):  # a container's user may have no name
        names.append(getpass.getuser())
    for name in filter(None, names):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "[removed]", text, flags=re.IGNORECASE)
    return text
