"""Which of a component's files hold its weights, where a folder has several saves side by side."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from trainer.errors import BadInput
from trainer.files import read_text

_LARGEST_INDEX = 100_000_000
_FILE = re.compile(
    r"(?P<stem>diffusion_pytorch_model|pytorch_model|model)"
    r"(?P<early>-\d+-of-\d+)?(\.(?P<variant>\w+))?(?P<late>-\d+-of-\d+)?\.(?P<kind>safetensors|bin)"
    r"(?P<index>\.index(\.(?P<index_variant>\w+))?\.json)?"
)
_AGAIN = "Download or copy the model again, into an empty folder."


@dataclass
class Save:
    """The files of one name, variant and kind."""

    whole: str | None = None
    index: str | None = None
    shards: tuple[str, ...] = ()


@dataclass(frozen=True)
class WeightFiles:
    names: list[str]
    shard_of: dict[str, str]
    """By tensor, as the index says. Empty without one."""


class IncompleteSave(BadInput):
    """Some of the shards are not there."""


def choose_save(names: Collection[str], variant: str | None, library: str = "diffusers") -> Save | None:
    """Safetensors before pickles, then the wanted variant, the plain files, any other, then the library's own name."""
    saves: dict[tuple, Save] = {}
    for name in sorted(names):
        if match := _FILE.fullmatch(name):
            own = variant_of(name)
            is_foreign = (match["stem"] == "diffusion_pytorch_model") != (library == "diffusers")
            rank = match["kind"] == "bin", own != variant, own or "", is_foreign, match["stem"]
            save = saves.setdefault(rank, Save())
            if match["index"]:
                save.index = name
            elif match["early"] or match["late"]:
                save.shards += (name,)
            else:
                save.whole = name
    # People download one variant's weights, and every variant's index with the other small files.
    with_weights = [rank for rank, save in saves.items() if save.whole or save.shards]
    return saves[min(with_weights or saves)] if saves else None


def variant_of(name: str) -> str | None:
    match = _FILE.fullmatch(name)
    return match and (match["variant"] or match["index_variant"])


def files_of(save: Save, folder: Path, present: Collection[str]) -> WeightFiles:
    """Those that the stock libraries would load. `folder` holds the index, and need not yet hold what is `present`."""
    # Of a whole file and an index, transformers takes the first and diffusers the second.
    if save.whole and not (save.index and save.index.startswith("diffusion_")):
        return WeightFiles([save.whole], {})
    if save.index is None:
        return WeightFiles(_one_whole_set(save.shards, folder), {})
    shard_of = _read_index(folder / save.index)
    names = sorted(set(shard_of.values()))
    missing = [name for name in names if name not in present]
    if save.whole and missing == names:  # saving in one piece removes the older shards, but not their index
        return WeightFiles([save.whole], {})
    if missing:
        raise IncompleteSave(f"{folder} lacks {missing[0]}, which {save.index} lists.", _AGAIN)
    return WeightFiles(names, shard_of)


def _read_index(path: Path) -> dict[str, str]:
    try:
        shard_of = dict(json.loads(read_text(path, _LARGEST_INDEX))["weight_map"])
        if shard_of and all(Path(name).name == name for name in shard_of.values()):
            return shard_of
    except (ValueError, TypeError, KeyError):
        pass
    raise BadInput(f"{path} is not a valid index of the files beside it.", _AGAIN)


def _one_whole_set(shards: tuple[str, ...], folder: Path) -> list[str]:
    numbers = [tuple(map(int, re.findall(r"-(\d+)-of-(\d+)", name)[0])) for name in shards]
    totals = sorted({total for _, total in numbers})
    if len(totals) > 1:
        raise BadInput(
            f"{folder} holds the shards of several saves (of {' and of '.join(map(str, totals))}), and no index.",
            "Move the older save's shards out of the folder.",
        )
    if len(numbers) != totals[0]:
        raise IncompleteSave(f"{folder} holds {len(numbers)} shards of {totals[0]}.", _AGAIN)
    return list(shards)
