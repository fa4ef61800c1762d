"""Writes docs/recipe.md and docs/recipe.schema.json from the schema: `python -m trainer.recipe.reference`."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.files import write_text
from trainer.recipe import keys
from trainer.recipe.document import MAX_BYTES, MAX_DEPTH, MAX_VALUES
from trainer.recipe.keys import Form, Key

_INTRODUCTION = f"""\
# Recipe

<!-- Generated from trainer/recipe/schema.py by `python -m trainer.recipe.reference`. -->

A recipe is a YAML file. Everything outside `memory` says what is learned; `memory` says how it fits.
Only `model`, `output_dir` and one source are required.

```yaml
model: black-forest-labs/FLUX.1-dev
output_dir: runs/dog
data:
  sources:
    - images: photos/dog
      prompt: a photo of sks dog
```

For completion in an editor, start the file with `# yaml-language-server: $schema=PATH`, where `PATH` leads to
[recipe.schema.json](recipe.schema.json).

## On the command line

| Argument | Effect |
|---|---|
| `RECIPE` | A file, or a shipped recipe's name, such as `flux_lora`. |
| `--images DIR` | Replaces `data.sources` by that one folder. |
| `--prompt TEXT` | Sets the prompt of the only source. |
| `train.steps=800`, `data.sources.0.repeats=3` | Sets any key, after the two above. List items count from 0. |
| `"data.trigger=a dog: #1"` | A key that takes text gets it exactly as typed. Other values are YAML. |
| `"samples.prompts=[a dog, a cat]"` | A list. Without the brackets, the whole text is one item. |
| `prior=` or `prior=null` | Puts a key or section back to its default. |

## How values are read

- The file is UTF-8, with or without a BOM, or UTF-16. Every mistake is reported at once, with its key and line.
- Relative paths start at the working directory, and `~` is your home folder.
- Write a Windows path bare or in single quotes. In double quotes `\\t` is a tab, so it is refused.
- Text stays as typed: `trigger: 007` and `prompt: no` need no quotes. Text that holds `: ` or ` #` does.
- `1e-4` is a number. `0,5` and `1,000` are refused, and so is `1.000` as a whole number. `vram: 12GB` is 12.
- `yes`, `no`, `on` and `off` work for switches. For a count of blocks they mean all and none.
- An empty key or section is as if absent. `hub: {{}}` turns a section on with its defaults.
- A key given twice is refused. So is a hub token: use `hf auth login` or `HF_TOKEN`.
- Limits, with aliases expanded: {MAX_BYTES // 1024} KiB, {MAX_VALUES:,} values and {MAX_DEPTH} levels.
"""


def reference_text() -> str:
    return "\n".join([_INTRODUCTION, *_sections((), {})])


def schema_text() -> str:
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
    write_text(Path("docs/recipe.md"), reference_text())
    write_text(Path("docs/recipe.schema.json"), schema_text())
