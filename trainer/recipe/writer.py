"""A recipe as YAML text that reads back equal."""

import io
import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from trainer.recipe.schema import Recipe


class _Representer(SafeRepresenter):
    def text(self, value: str) -> Any:
        # Only double quotes can hold every character. YAML itself quotes plain text that looks like a number.
        if re.fullmatch(r"[\w/][\w/.,@+ -]*", value):
            style = None
        elif value.isprintable():
            style = "'"
        else:
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", value, style=style)


_Representer.add_representer(str, _Representer.text)


def recipe_text(recipe: Recipe, complete: bool = True) -> str:
    """With `complete=False`, keys at their defaults are left out."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 2**30
    yaml.indent(mapping=2, sequence=4, offset=2)
    text = io.StringIO()
    yaml.dump(recipe.model_dump(mode="json", exclude_defaults=not complete), text)
    return text.getvalue()
