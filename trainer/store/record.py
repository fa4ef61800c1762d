"""A run's present record. The report, the model card and the upload are made from it, and never from a listing."""

import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from trainer import run_files
from trainer.errors import BadInput
from trainer.files import write_text
from trainer.recipe.schema import Recipe
from trainer.store.amendments import Amendment
from trainer.store.summary import Summary

FORMAT = 1


@dataclass(frozen=True)
class Sample:
    name: str
    """Its path from the run's folder."""
    step: int
    prompt: str
    seed: int
    sampling: dict[str, Any]
    """The size, steps, guidance and negative prompt."""


@dataclass(frozen=True)
class SavedLora:
    """A file for image tools. The user may have taken it away since."""

    name: str
    """Its path from the run's folder."""
    step: int
    epoch: int
    dtype: str


@dataclass(frozen=True)
class Finished:
    identity: dict[str, Any]
    step: int
    outputs: list[str]
    """The names of the trained weights' files."""


@dataclass(frozen=True)
class RunRecord:
    """A new field needs a default, which is what older runs get."""

    recipe: dict[str, Any] | None = None
    """As it was last launched, whatever the user has since done to the copy in the folder."""
    launched_in: str | None = None
    """The folder from which the recipe's relative paths start."""
    summary: Summary | None = None
    triggers: list[str] = field(default_factory=list)
    """The words that the trained captions hold."""
    class_prompts: list[str] = field(default_factory=list)
    autoencoder_class: str | None = None
    samples: list[Sample] = field(default_factory=list)
    """Those of this run's weights and its present prompts."""
    loras: list[SavedLora] = field(default_factory=list)
    """One for each checkpoint that this run has had, in order."""
    final_lora: SavedLora | None = None
    amendments: list[Amendment] = field(default_factory=list)
    steps_per_epoch: int | None = None
    finished: Finished | None = None
    published: bool = False
    """Whether the last launch came to its end, and wrote the report and the model card."""
    uploaded: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """By repository, the files that the run has put there, each with its hashes."""
    inherits_files: bool = False
    """Whether the folder may hold files of this run from before there was a record of each."""

    def launched_recipe(self) -> Recipe:
        return Recipe.model_validate(self.recipe)


def load_record(folder: Path) -> RunRecord:
    """An empty one if there is none, or if it is damaged."""
    try:
        stored = dict(json.loads((folder / run_files.RECORD).read_bytes()))
        version = int(stored.get("format", FORMAT))
        if version <= FORMAT:
            values = {each.name: stored[each.name] for each in fields(RunRecord) if each.name in stored}
            values["samples"] = [Sample(**sample) for sample in stored.get("samples", ())]
            values["loras"] = [SavedLora(**saved) for saved in stored.get("loras", ())]
            values["amendments"] = [Amendment(**amendment) for amendment in stored.get("amendments", ())]
            if stored.get("final_lora"):
                values["final_lora"] = SavedLora(**stored["final_lora"])
            if stored.get("finished"):
                values["finished"] = Finished(**stored["finished"])
            return RunRecord(**values)
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return RunRecord()
    raise BadInput(f"{folder} holds a run of format {version}, from a newer fitbooth.", "Upgrade fitbooth.")


def save_record(folder: Path, record: RunRecord) -> None:
    write_text(folder / run_files.RECORD, json.dumps({"format": FORMAT, **vars(record)}, default=vars))


def starting_folders(run: Path, output_dir: Path, launched_in: str | None) -> list[Path]:
    """Where a recipe's relative paths may start. A project that was moved whole is found by the run's own place."""
    starts, parts = [], run.absolute().parts
    kept = len(parts) - len(output_dir.parts)
    if not output_dir.is_absolute() and parts[kept:] == output_dir.parts:
        starts.append(Path(*parts[:kept]))
    if launched_in:
        starts.append(Path(launched_in))
    return starts
