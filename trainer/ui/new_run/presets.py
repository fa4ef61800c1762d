"""The shipped recipes as starting points, and changing from one to another without losing one's own edits."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from trainer.recipe.document import parse
from trainer.recipe.keys import Key
from trainer.recipe.problems import Problems
from trainer.recipe.reader import SHIPPED
from trainer.ui.new_run.splicing import value_at, values_of, with_value
from trainer.ui.new_run.yaml_text import comments_of


@dataclass(frozen=True)
class Preset:
    title: str
    """The first sentence of its opening comment."""
    text: str
    model: str | None
    is_gated: bool


@cache
def presets() -> dict[str, Preset]:
    texts = {path.stem: path.read_text(encoding="utf-8") for path in sorted(SHIPPED.glob("*.yaml"))}
    gated = re.findall(r"^model: (\S+) +# gated", "\n".join(texts.values()), re.MULTILINE)
    found = {}
    for name, text in texts.items():
        sentence = re.split(r"\.(?: |$)", text.partition("\n")[0].removeprefix("# "))[0]
        title, model = re.sub(r"^An? (?=[A-Z])", "", sentence), values_of(text).get("model")
        found[name] = Preset(title, text, model, model in gated)
    return found


def switched(text: str, old: Preset | None, new: Preset) -> str:
    """`new`, with the keys and comments by which `text` departs from `old`.

    A recipe that did not start from a preset is all the user's own, and only its model changes.
    """
    if old is None:
        return with_value(text, ("model",), new.model)
    result = new.text
    for key, value in _departures(values_of(old.text), values_of(text), ()):
        if key != ("model",) or new.model is None:
            result = with_value(result, key, value)
    return _with_comments(result, _own_comments(text, old.text))


def _departures(old: Any, own: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    if isinstance(old, dict) and isinstance(own, dict):
        # Removals first, so that `epochs` never stands beside `steps`.
        for name in [*(name for name in old if name not in own), *own]:
            yield from _departures(old.get(name), own.get(name), (*key, name))
    elif isinstance(old, list) and isinstance(own, list) and len(own) >= len(old) and key[-1] == "sources":
        for index, item in enumerate(own):
            yield from _departures(value_at(old, (index,)), item, (*key, index))
    elif old is None and isinstance(own, dict) and own and isinstance(key[-1], str):
        yield from _departures({}, own, key)
    elif old != own:
        yield key, own


def _lines_of_keys(text: str) -> dict[Key, int]:
    problems = Problems()
    parse(text, problems)
    return {key: int(place.split()[-1]) for key, place in problems.places.items()}


def _own_comments(text: str, preset: str) -> list[tuple[Key, str]]:
    """Each with the key on its line, or else the next one."""
    shipped, lines = set(comments_of(preset).values()), _lines_of_keys(text)
    return [
        (next((key for key, at in lines.items() if at >= line), ()), comment)
        for line, comment in comments_of(text).items()
        if comment not in shipped
    ]


def _with_comments(text: str, comments: list[tuple[Key, str]]) -> str:
    """Above their keys. Those whose key is gone go last."""
    places, lines = _lines_of_keys(text), text.split("\n")
    for key, comment in reversed(comments):
        at = places.get(key, len(lines)) - 1
        indent = " " * (len(lines[at]) - len(lines[at].lstrip()))
        lines[at] = f"{indent}{comment}\n{lines[at]}"
    return "\n".join(lines)
