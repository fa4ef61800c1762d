"""The form's fields, from the recipe's schema, and the way between what they hold and the recipe's values."""

import re
from typing import Any

from trainer.recipe import keys
from trainer.recipe.keys import Form, Key
from trainer.ui.new_run.yaml_text import Bare

Typed = str | list[str] | dict[str, str] | None
"""A field's text, or its lines. None leaves the key out, and a section adds one."""

_NUMBER_OR_WORD = re.compile(r"[-+.]?\w(?:[\w.+ -]*\w)?", re.ASCII)
_INSTEAD_OF: dict[Key, Key] = {("train", "steps"): ("train", "epochs"), ("train", "epochs"): ("train", "steps")}


def fields_of(key: Key = ()) -> list[dict[str, Any]]:
    """One for each key in that section. Sections hold their own."""
    return [_field((*key, name), form) for name, form in keys.children(key).items()]


def shown(value: Any) -> Any:
    """A recipe's values with text in place of every number and truth value."""
    if isinstance(value, dict):
        return {name: shown(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [shown(item) for item in value]
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        short = f"{value:e}" if 0 < abs(value) < 1e-3 else repr(value)
        return re.sub(r"\.?0*e-0*", "e-", short) if float(short) == value else repr(value)
    return "" if value is None else str(value)


def changes_for(key: Key, typed: Typed) -> list[tuple[Key, Any]]:
    """What to write for what was typed. Whether it is valid is for the reader to say."""
    value = _value(key, typed)
    if key in _INSTEAD_OF and value is not None:
        return [(key, value), (_INSTEAD_OF[key], None)]
    return [(key, value)]


def key_named(dotted: str) -> Key:
    return tuple(int(part) if part.isdecimal() and len(part) < 9 else part for part in dotted.split("."))


def _field(key: Key, form: Form) -> dict[str, Any]:
    field = {"name": key[-1], "help": form.get("description") or keys.forms(key)[0].get("description", "")}
    default = form.get("default", "")
    if keys.children(key):
        return field | {"kind": "section", "is_optional": default is None, "fields": fields_of(key)}
    if keys.children((*key, 0)):
        return field | {"kind": "sections", "fields": fields_of((*key, 0))}
    choices = keys.choices(key) + (["true", "false"] if "boolean" in keys.kinds(key) else [])
    is_closed = all(each["type"] == "boolean" or each.keys() & {"enum", "const"} for each in keys.forms(key))
    if keys.is_list(key) and keys.is_text((*key, 0)):
        kind = "lines"
    elif is_closed:
        kind = "choice"
    else:
        kind = "text"
    default = shown(default)
    return field | {
        "kind": kind,
        "choices": choices or keys.choices((*key, 0)),
        "default": ", ".join(default) if isinstance(default, list) else default,
        "takes": keys.accepted(key),
    }


def _value(key: Key, typed: Typed) -> Any:
    if isinstance(typed, dict):
        return {name: _value((*key, name), item) for name, item in typed.items()}
    if isinstance(typed, list):
        return [_value((*key, index), item) for index, item in enumerate(typed) if item.strip()]
    text = (typed or "").strip()
    if not text:
        return None
    if keys.is_path(key):
        return text.strip('"') or None  # as Windows' "Copy as path" gives it
    if keys.is_text(key):
        return text
    if "array" in keys.kinds(key) and text not in keys.choices(key):
        parts = text.removeprefix("[").removesuffix("]").split(",")
        if len(parts) > 1 or keys.kinds((*key, 0)) != keys.kinds(key) - {"array"} or keys.is_text((*key, 0)):
            return _value(key, parts)
        text = parts[0].strip()
    return Bare(text) if _NUMBER_OR_WORD.fullmatch(text) else text
