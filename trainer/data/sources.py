"""Lists the pictures of each source, keeping the parts of a recipe out of each other's folders."""

import os
from dataclasses import replace
from pathlib import Path

from trainer.data import captions
from trainer.data.example import Entry, Findings
from trainer.data.folders import list_folder
from trainer.data.pictures import was_drawn_here
from trainer.data.tables import is_local, list_dataset
from trainer.data.walk import is_picture, shown, some, walk
from trainer.errors import BadInput
from trainer.recipe.schema import Recipe, Source


def missing_sources(recipe: Recipe) -> list[str]:
    """Local sources that do not exist yet."""
    return [str(path) for source in _all_sources(recipe) if (path := _local_path(source)) and not os.path.exists(path)]


def list_sources(recipe: Recipe, sources: list[Source], findings: Findings) -> list[Entry]:
    """Their pictures, with the trigger in place of its placeholders. What is wrong goes into `findings`."""
    entries, reserved = [], reserved_folders(recipe)
    for source in sources:
        try:
            entries += _list_source(recipe, source, reserved, findings)
        except BadInput as error:
            findings.problems.append(f"{error.cause} {error.remedy}")
    return _with_placeholders_filled(entries, captions.trigger_of(recipe.data), findings)


def reserved_folders(recipe: Recipe) -> list[Path]:
    """Folders with a job of their own, which are skipped when they lie inside a source."""
    held_out = [source.images for source in recipe.validation_sources]
    masks = [source.masks for source in _all_sources(recipe)]
    references = [folder for source in _all_sources(recipe) for folder in source.references]
    return [recipe.output_dir, recipe.cache_folder, recipe.class_folder, *filter(None, held_out + masks), *references]


def report_photos_in_run_folders(recipe: Recipe, has_begun: bool, findings: Findings) -> None:
    """A source is read without the run's folders inside it, so nobody's photos may be in those unawares.

    Once a run has begun, a picture put into its folder is only listed: it must not keep the run from resuming.
    """
    sources = [source.images for source in _all_sources(recipe) if source.images]
    for key, folder in (("output_dir", recipe.output_dir), ("cache_dir", recipe.cache_dir)):
        if folder is None or not folder.is_dir():
            continue
        around = next((source for source in sources if source.resolve() in folder.resolve().parents), None)
        if around is None:
            continue
        files = walk(folder, reserved_folders(recipe) + sources, Findings())
        photos = [shown(folder, name) for name, path in files.items() if is_picture(name) and not was_drawn_here(path)]
        if has_begun:
            findings.skipped += [f"{name} (inside {key})" for name in photos]
        elif photos:
            findings.problems.append(
                f"{key} lies inside the source {around} and holds {some(photos)}, which would not be trained on. "
                f"Give {key} a folder of its own."
            )


def _list_source(recipe: Recipe, source: Source, reserved: list[Path], findings: Findings) -> list[Entry]:
    masked = recipe.data.masked_loss
    _check_exists(_local_path(source))
    if masked:
        _check_exists(source.masks)
    problems, skipped = len(findings.problems), len(findings.skipped)
    if source.images is None:
        entries = list_dataset(source, recipe.data, reserved, findings)
    else:
        _check_folder(recipe, source.images)
        for folder in source.references:
            _check_references(source.images, folder)
        entries = list_folder(source, recipe.data, reserved, findings)
    if len(findings.problems) > problems:
        return entries
    if not entries:
        cause = f"{source.images or source.dataset} has no pictures."
        if others := findings.skipped[skipped : skipped + 3]:
            cause += f" It holds {', '.join(others)}."
        raise BadInput(cause, "Give the folder that holds the subject's pictures.")
    if not source.captions and any(_lacks_a_prompt(entry, recipe.data.trigger) for entry in entries):
        raise BadInput(
            f"{source.images or source.dataset} has `captions: false` and no prompt.",
            "Give the source a `prompt` (--prompt), or remove `captions: false` to use its captions.",
        )
    if source.masks and not masked:
        findings.notes.append("A source's `masks` are not used, because data.masked_loss is off.")
    elif source.masks and not any(entry.mask for entry in entries):
        raise BadInput(f"No mask in {source.masks} is named like a picture.", "The mask of a.jpg is a.png.")
    return entries


def _lacks_a_prompt(entry: Entry, trigger: str | None) -> bool:
    """An empty prompt is enough beside a trigger."""
    return entry.prompt is None or not captions.clean(entry.prompt + (trigger or ""))


def _with_placeholders_filled(entries: list[Entry], trigger: str | None, findings: Findings) -> list[Entry]:
    def filled(text: str | None) -> str | None:
        return text and captions.fill_placeholders(text, trigger)

    if trigger:
        return [replace(entry, caption=filled(entry.caption), prompt=filled(entry.prompt)) for entry in entries]
    found = {entry.name: captions.PLACEHOLDER.search(entry.caption or entry.prompt or "") for entry in entries}
    if marks := {name: match[0] for name, match in found.items() if match}:
        findings.problems.append(
            f"`{next(iter(marks.values()))}` stands for the trigger in the caption of {some(list(marks))}, "
            "and there is no trigger. Name your subject, as in data.trigger=sks."
        )
    return entries


def _check_exists(path: Path | None) -> None:
    if path is None or os.path.exists(path):
        return
    remedy = "Relative paths start at the working directory."
    if "\\" in path.name:
        remedy += " Write it with forward slashes."
    raise BadInput(f"{path} does not exist.", remedy)


def _check_folder(recipe: Recipe, folder: Path) -> None:
    if not folder.is_dir():
        raise BadInput(f"{folder} is a file.", "`images` takes a folder: unpack an archive, or use `dataset`.")
    written = {"output_dir": recipe.output_dir}
    if recipe.prior:
        written["prior.images"] = recipe.class_folder
    for key, other in written.items():
        if other.resolve() == folder.resolve():
            raise BadInput(
                f"{folder} is both a source and {key}, so generated pictures would be taken for the subject.",
                f"Give {key} a folder of its own.",
            )


def _check_references(images: Path, folder: Path) -> None:
    _check_exists(folder)
    if not folder.is_dir():
        raise BadInput(f"{folder} is a file.", "A source's `references` are folders of pictures named like its own.")
    if folder.resolve() == images.resolve():
        raise BadInput(
            f"{folder} is both a source's `images` and its `references`, which teaches the model to change nothing.",
            "Put the `after` pictures in one folder, and the `before` pictures in another.",
        )


def _all_sources(recipe: Recipe) -> list[Source]:
    return recipe.data.sources + recipe.validation_sources


def _local_path(source: Source) -> Path | None:
    if source.dataset and is_local(source.dataset):
        return Path(source.dataset)
    return source.images
