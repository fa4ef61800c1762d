"""Pieces of YAML: a value written so that it reads back as itself, and a text's comments."""

import json
import re
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML

_PLAIN_TEXT = re.compile(r"(?:[^\W\d]|/)(?:[\w/.@+ -]*[\w/])?")
_WORDS_WITH_A_MEANING = ("null", "true", "false", "yes", "no", "on", "off", "y", "n")


@dataclass(frozen=True)
class Bare:
    """A number or word that is written as it was typed, so that 1e-4 does not become 0.0001."""

    text: str


def inline(value: Any) -> str:
    """On one line. Text is quoted unless it is sure to stay text, inside brackets too."""
    if isinstance(value, Bare):
        return value.text
    if isinstance(value, dict):
        return "{" + ", ".join(f"{inline(name)}: {inline(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(inline, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    if _PLAIN_TEXT.fullmatch(value) and value.lower() not in _WORDS_WITH_A_MEANING:
        return value
    if value.isprintable():
        return "'" + value.replace("'", "''") + "'"
    return json.dumps(value)


def is_inline(value: Any) -> bool:
    """Sections and lists of text read best as lines."""
    if isinstance(value, list):
        return not any(isinstance(item, str | dict) for item in value)
    return not (isinstance(value, dict) and value)


def block(value: dict | list, column: int) -> str:
    """As whole lines."""
    indent, lines = " " * column, []
    if isinstance(value, list):
        for item in value:
            written = f"{inline(item)}\n" if is_inline(item) else block(item, column + 2).lstrip()
            lines.append(f"{indent}- {written}")
    else:
        for name, item in value.items():
            written = f" {inline(item)}\n" if is_inline(item) else f"\n{block(item, column + 2)}"
            lines.append(f"{indent}{inline(name)}:{written}")
    return "".join(lines)


def comments_of(text: str) -> dict[int, str]:
    """By line, counted from 1. A # inside a value starts none."""
    characters = list(text)
    for token in YAML(typ="safe", pure=True).scan(text):
        if token.id == "<scalar>":
            start = token.start_mark.index
            if token.style in ("|", ">"):  # A comment may follow the sign.
                start = text.find("\n", start) + 1
            for index in range(start, token.end_mark.index):
                if characters[index] == "#":
                    characters[index] = " "
    pairs = zip("".join(characters).split("\n"), text.split("\n"), strict=True)
    return {number: line[blanked.index("#") :] for number, (blanked, line) in enumerate(pairs, 1) if "#" in blanked}
