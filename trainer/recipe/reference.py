"""Writes docs/recipe.schema.json, and docs/recipe.md's tables, from the schema."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.files import write_text
from trainer.recipe import keys
from trainer.recipe.document import MAX_BYTES, MAX_DEPTH, MAX_VALUES
from trainer.recipe.keys import Form, Key
from trainer.recipe.schema import MOST_PROMPTS, MOST_SOURCES

MARKER = "<!-- The rest is generated from trainer/recipe/schema.py by `python -m trainer.recipe.reference`. -->"

_LIMITS = f"""\
## Limits

A recipe has at most {MOST_SOURCES:,} sources and {MOST_PROMPTS:,} sample prompts. With its aliases expanded, it
may take {MAX_BYTES // 1024**2} MiB, {MAX_VALUES:,} values and {MAX_DEPTH} levels.
"""


def reference_text(page: str) -> str:
    """The page with all that follows its marker written anew."""
    introduction = page.partition(MARKER)[0]
    return "\n".join([f"{introduction}{MARKER}\n", *_sections((), {}), _LIMITS])


def schema_text() -> str:
    """The JSON Schema for editors, with the rule that a source has one origin."""
    schema: Form = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | copy.deepcopy(keys.json_schema())
    for section in [schema, *schema["$defs"].values()]:
        for form in section["properties"].values():
            form.pop("title", None)
            if isinstance(form.get("default"), dict):
                del form["default"]
    schema["$defs"]["Source"]["oneOf"] = [
        {"required": [origin], "properties": {origin: {"type": "string"}}} for origin in ("images", "dataset")
    ]
    return json.dumps(schema, indent=2) + "\n"


def _sections(key: Key, described: dict[str, str]) -> Iterator[str]:
    section = keys.forms(key)[0]
    title = f"`{keys.dotted(key).removesuffix('.0')}`" if key else "Top level"
    if section["title"] in described:
        yield f"## {title}\n\nEach item has the keys of {described[section['title']]}.\n"
        return
    described[section["title"]] = title
    rows = [_row((*key, name), form, name in section.get("required", [])) for name, form in keys.children(key).items()]
    table = "\n".join(["| Key | Takes | Default | Meaning |", "|---|---|---|---|", *rows])
    yield f"## {title}\n\n{section['description']}\n\n{table}\n"
    for name in keys.children(key):
        for inner in ((*key, name), (*key, name, 0)):
            if keys.children(inner):
                yield from _sections(inner, described)


def _row(key: Key, form: Form, required: bool) -> str:
    default = "required" if required else _shown(form.get("default"))
    # pydantic leaves out a description that repeats the section's own.
    cells = [f"`{key[-1]}`", keys.accepted(key), default, form.get("description") or keys.forms(key)[0]["description"]]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _shown(default: Any) -> str:
    if default is None or isinstance(default, dict):
        return ""
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


if __name__ == "__main__":
    reference = Path("docs/recipe.md")
    write_text(reference, reference_text(reference.read_text(encoding="utf-8")))
    write_text(Path("docs/recipe.schema.json"), schema_text())
