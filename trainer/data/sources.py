"""Lists the pictures of each part of a recipe, keeping the parts out of each other's folders."""

import os
from dataclasses import replace
from pathlib import Path

from trainer.data.example import Entry, Findings
from trainer.data.folders import list_folder
from trainer.data.tables import is_local, list_dataset
from trainer.errors import BadInput
from trainer.recipe.schema import Recipe, Source


def missing_sources(recipe: Recipe) -> list[str]:
    """Local sources that do not exist yet."""
    return [str(path) for source in _all_sources(recipe) if (path := _local_path(source)) and not os.path.exists(path)]


def list_sources(recipe: Recipe, sources: list[Source], findings: Findings) -> list[Entry]:
    entries = []
    for source in sources:
        try:
            entries += _list_source(recipe, source, findings)
        except BadInput as error:
            findings.problems.append(f"{error.cause} {error.remedy}")
    return entries


def list_priors(recipe: Recipe, findings: Findings) -> list[Entry]:
    if recipe.prior is None or not os.path.exists(recipe.class_folder):
        return []
    source = Source(images=recipe.class_folder, prompt=recipe.prior.prompt)
    subjects = [other.images for other in recipe.data.sources if other.images]
    entries = list_folder(source, False, _reserved(recipe) + subjects, findings, limit=recipe.prior.count)
    return [replace(entry, repeats=1) for entry in entries]


def _list_source(recipe: Recipe, source: Source, findings: Findings) -> list[Entry]:
    masked = recipe.data.masked_loss
    for path in filter(None, [_local_path(source), source.masks if masked else None]):
        if not os.path.exists(path):
            slashes = " Write it with forward slashes." if "\\" in path.name else ""
            raise BadInput(f"{path} does not exist.", f"Relative paths start at the working directory.{slashes}")
    problems, skipped = len(findings.problems), len(findings.skipped)
    if source.images is None:
        entries = list_dataset(source, masked, findings)
    else:
        _check_folder(recipe, source.images)
        entries = list_folder(source, masked, _reserved(recipe), findings)
    if not entries and len(findings.problems) == problems:
        others = f" It holds {', '.join(findings.skipped[skipped:][:3])}." if findings.skipped[skipped:] else ""
        raise BadInput(f"{source.images or source.dataset} has no pictures.{others}", "Check the path.")
    if source.masks and not masked:
        findings.notes.append("A source's `masks` are not used, because data.masked_loss is off.")
    elif source.masks and entries and not any(entry.mask for entry in entries):
        raise BadInput(f"No mask in {source.masks} is named like a picture.", "The mask of a.jpg is a.png.")
    return entries


def _check_folder(recipe: Recipe, folder: Path) -> None:
    if not folder.is_dir():
        raise BadInput(f"{folder} is a file.", "`images` takes a folder: unpack an archive, or use `dataset`.")
    written = {"output_dir": recipe.output_dir, "prior.images": recipe.class_folder if recipe.prior else None}
    for key, other in written.items():
        if other and other.resolve() == folder.resolve():
            raise BadInput(
                f"{folder} is both a source and {key}, so generated pictures would be taken for the subject.",
                f"Give {key} a folder of its own.",
            )


def _reserved(recipe: Recipe) -> list[Path]:
    """Folders with a job of their own, which are skipped when they lie inside a source."""
    held_out = [source.images for source in (recipe.validation.sources if recipe.validation else [])]
    masks = [source.masks for source in _all_sources(recipe)]
    return [recipe.output_dir, recipe.cache_folder, recipe.class_folder, *filter(None, held_out + masks)]


def _all_sources(recipe: Recipe) -> list[Source]:
    return recipe.data.sources + (recipe.validation.sources if recipe.validation else [])


def _local_path(source: Source) -> Path | None:
    return source.images or (Path(source.dataset) if source.dataset and is_local(source.dataset) else None)
