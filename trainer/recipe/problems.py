"""Everything wrong with a recipe, gathered and told at once, by key and line."""

import re
from typing import Any

from pydantic import ValidationError

from trainer.errors import BadInput
from trainer.recipe import keys
from trainer.recipe.keys import Key
from trainer.recipe.suggestions import explain_unknown, mistyped
from trainer.text import printable

TOKEN_ADVICE = "a hub token does not belong in a recipe, which gets shared. Run `hf auth login` or set HF_TOKEN"
COMMA_ADVICE = "write numbers with a decimal point and no thousands separator, as in 0.5 or 1000"
MOST_SHOWN = 30


class Problems:
    def __init__(self, title: str = "The recipe") -> None:
        self.title = title
        self.places: dict[Key, str] = {}
        self._found: dict[Key, str] = {}
        self._spoiled: set[Key] = set()

    def add(self, key: Key, text: str) -> None:
        """Keeps a key's first problem, and none below it: later ones are its consequences."""
        if not any(key[:length] in self._found for length in range(1, len(key) + 1)):
            self._found[key] = text
            self._spoiled.update(key[:length] for length in range(len(key) + 1))

    def add_unknown(self, key: Key) -> None:
        # Looking for a near miss is slow, and a file that is no recipe has thousands of unknown keys.
        self.add(key, _unknown(key) if len(self._found) < MOST_SHOWN else "unknown key")

    def add_invalid(self, error: ValidationError) -> None:
        """Puts what pydantic found into our words."""
        # Deepest first: a wrong item says more than the list around it failing each member of a union.
        for detail in sorted(error.errors(), key=lambda detail: -len(_known_part(detail["loc"]))):
            key = _known_part(detail["loc"])
            if key in self._spoiled and detail["type"] != "missing":
                continue
            if detail["type"] == "value_error":
                self.add(key, str(detail["ctx"]["error"]))
            elif detail["type"] == "too_long" and keys.is_list(key):
                self.add(key, f"has {len(detail['input']):,} items, past the limit of {detail['ctx']['max_length']:,}")
            elif detail["type"] == "missing":
                self.add(key, _missing(key))
            else:
                self.add(key, _wrong_value(key, detail["input"]))

    def listed(self) -> list[tuple[Key, str, str]]:
        """Each problem's key, place and sentence, in the order of their lines."""
        return [(key, self._place(key), _as_sentence(text)) for key, text in self._in_order()]

    def raise_any(self) -> None:
        """Raises one BadInput for all the problems, in the order of their lines."""
        if not self._found:
            return
        lines = [f"  {self._where(key)}: {_as_sentence(text)}" for key, text in self._in_order()]
        if len(lines) > MOST_SHOWN:
            lines[MOST_SHOWN:] = [f"  ... and {len(lines) - MOST_SHOWN} more."]
        count = "a problem" if len(self._found) == 1 else f"{len(self._found)} problems"
        cause = "\n".join([f"{self.title} has {count}:", *lines])
        raise BadInput(printable(cause), "Correct that and run again. docs/recipe.md lists every key.")

    def _in_order(self) -> list[tuple[Key, str]]:
        return sorted(self._found.items(), key=lambda item: int(re.sub(r"\D", "", self._place(item[0])) or 10**9))

    def _place(self, key: Key) -> str:
        known = (key[:length] for length in range(len(key), 0, -1) if key[:length] in self.places)
        return self.places.get(next(known, ()), "")

    def _where(self, key: Key) -> str:
        name = keys.dotted(key)[:120]
        return f"{name} ({self._place(key)})" if self._place(key) else name


def _as_sentence(text: str) -> str:
    return text if text.endswith("?") else f"{text.rstrip('.')}."


def _known_part(location: Key) -> Key:
    """Drops the names of a union's members, which pydantic puts among the keys."""
    key: Key = ()
    for part in location:
        if keys.forms((*key, part)):
            key = (*key, part)
    return key


def _missing(key: Key) -> str:
    if key in [("data",), ("data", "sources")]:
        return "no pictures are named. Add `data.sources`, or pass --images FOLDER"
    return f"missing. It takes {keys.accepted(key)}"


def _wrong_value(key: Key, value: Any) -> str:
    text = f"must be {keys.accepted(key)}, not {_shown(value)}"
    if isinstance(value, str):
        if re.fullmatch(r"[-+]?[\d.]*[, '\xa0\u202f]\d[\d,. ]*(e[-+]?\d+)?\s*(gb)?", value, re.IGNORECASE):
            return f"{text}; {COMMA_ADVICE}"
        if close := mistyped(value[:80].lower(), keys.choices(key)):
            return f"{text}. Did you mean `{close}`?"
    elif keys.is_text(key) and isinstance(value, dict | list):
        return f"{text}. Put quotes around text that holds a colon or brackets"
    return text


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "a section"
    if value in (None, ""):
        return "an empty value"
    text = str(value)
    return f"`{text}`" if len(text) < 78 else f"`{text[:75]}...`"


def _unknown(key: Key) -> str:
    typed = str(key[-1])[:80]
    name = re.sub(r"[-\s]+", "_", typed.strip().lower())
    if re.fullmatch(r"((hub|hf|access|auth|use_auth|huggingface)_)?token", name):
        return TOKEN_ADVICE
    if "\xa0" in typed:
        return "unknown key. Replace the non-breaking spaces on this line with ordinary ones"
    return explain_unknown(key, name)
