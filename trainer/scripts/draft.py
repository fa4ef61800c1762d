"""A recipe in the making. Its errors name the flag that was typed, beside the key."""

import re
from typing import Any

from trainer.errors import BadInput
from trainer.recipe.reader import build_recipe
from trainer.recipe.schema import Recipe
from trainer.scripts.command_line import CommandLine


class Draft:
    def __init__(self, line: CommandLine) -> None:
        self.line = line
        self._values: dict[str, Any] = {}
        self._origins: dict[str, str] = {}

    def copy(self, flags: dict[str, str]) -> None:
        """Gives each key its flag's value."""
        for key, flag in flags.items():
            self.set(key, self.line[flag], flag)

    def set(self, key: str, value: Any, flag: str | None = None) -> None:
        """`key` is dotted. None leaves it at the recipe's default."""
        if value is None:
            return
        *sections, name = key.split(".")
        section = self._values
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
        if flag:
            self._origins[key] = flag

    def recipe(self) -> Recipe:
        values = _with_lists(self._values)
        try:
            return build_recipe(values)
        except BadInput as error:
            cause = re.sub(r"(?m)(?<=^  )[\w.]+(?=:)", lambda key: self._named(key[0]), error.cause)
            raise BadInput(cause, "Correct the flags and run again.") from None

    def _named(self, key: str) -> str:
        # The optimizer's section is refused as a whole only for its rate.
        flag = self._origins.get("optimizer.lr" if key == "optimizer" else key)
        return f"--{flag} ({key})" if flag else key


def _with_lists(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    items = {name: _with_lists(item) for name, item in value.items()}
    return list(items.values()) if "0" in items else items
