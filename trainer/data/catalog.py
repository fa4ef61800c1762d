"""The data check: everything that a recipe trains on, proved readable before any model loads."""

import math
from dataclasses import dataclass, replace

from trainer.data import captions
from trainer.data.buckets import all_buckets, buckets_for
from trainer.data.example import Entry, Example, Findings, Stored
from trainer.data.inspection import Facts, inspect_all
from trainer.data.sources import list_priors, list_sources, missing_sources
from trainer.data.summary import DataSummary, Picture, summarize
from trainer.errors import BadInput
from trainer.recipe.schema import Data, Recipe
from trainer.seeds import derive_seed, digest

__all__ = ["Catalog", "Example", "missing_sources", "read_catalog"]

MAX_EPOCH_ROWS = 5_000_000
MOST_PROBLEMS_SHOWN = 200

_MASK_ASPECT_TOLERANCE = 0.02
_MOST_NAMES_SHOWN = 20


@dataclass(frozen=True)
class Catalog:
    subjects: tuple[Example, ...]
    priors: tuple[Example, ...]
    held_out: tuple[Example, ...]
    missing_priors: int
    summary: DataSummary

    def fingerprints(self) -> dict[str, str]:
        """Each changes with its pictures' content, captions, repeats, buckets or order, and with nothing else."""
        parts = {"subjects": self.subjects, "priors": self.priors, "held_out": self.held_out}
        return {
            name: digest([(e.digest, e.caption, e.repeats, e.bucket.width, e.bucket.height) for e in examples])
            for name, examples in parts.items()
        }


def read_catalog(recipe: Recipe, multiple: int, remember: bool = True) -> Catalog:
    """With `remember`, what was learned of each file is kept in the cache folder for the next run."""
    data, findings = recipe.data, Findings()
    all_buckets(data, multiple)  # Refuses too small a resolution before the long part.
    listed = [
        list_sources(recipe, data.sources, findings),
        list_priors(recipe, findings),
        list_sources(recipe, recipe.validation.sources if recipe.validation else [], findings),
    ]
    stored = (item for entries in listed for entry in entries for item in (entry.picture, entry.mask) if item)
    facts = inspect_all(stored, recipe.cache_folder, remember)
    subjects, priors, held_out = (
        _pictures(entries, facts, data, multiple, trigger, findings)
        for entries, trigger in zip(listed, [data.trigger, None, data.trigger], strict=True)
    )
    _raise_problems(findings.problems)
    subjects, taken = _hold_out(subjects, recipe)
    held_out += taken
    if (rows := sum(example.repeats for example in _examples(subjects))) > MAX_EPOCH_ROWS:
        raise BadInput(f"An epoch would have {rows:,} rows; the limit is {MAX_EPOCH_ROWS:,}.", "Lower `repeats`.")
    missing = recipe.prior.count - len(priors) if recipe.prior else 0
    return Catalog(
        subjects=_examples(subjects),
        priors=_examples(priors),
        held_out=tuple(replace(example, repeats=1) for example in _examples(held_out)),
        missing_priors=missing,
        summary=summarize(subjects, priors, held_out, missing, data.masked_loss, findings),
    )


def _pictures(
    entries: list[Entry],
    facts: dict[Stored, Facts | str],
    data: Data,
    multiple: int,
    trigger: str | None,
    findings: Findings,
) -> list[Picture]:
    pictures, uncaptioned = [], []
    for entry in entries:
        caption = captions.with_trigger(entry.caption or captions.clean(entry.prompt or ""), trigger)
        if not caption or (entry.caption is None and entry.prompt is None):
            uncaptioned.append(entry.name)
        found, mask = facts[entry.picture], facts[entry.mask] if entry.mask else None
        if isinstance(found, str):
            findings.problems.append(f"{entry.name} {found}.")
            continue
        if mask and (problem := _mask_problem(found, mask)):
            findings.problems.append(f"The mask of {entry.name} {problem}.")
        content = digest(found.digest, mask.digest) if isinstance(mask, Facts) else found.digest
        size = found.width, found.height
        examples = tuple(
            Example(entry.name, content, caption, size, bucket, entry.repeats, entry.picture, entry.mask)
            for bucket in buckets_for(size, data, multiple)
        )
        pictures.append(Picture(examples, found.digest, entry.caption is not None, bool(mask or found.transparent)))
    if uncaptioned:
        more = f" and {len(uncaptioned) - _MOST_NAMES_SHOWN:,} more" * (len(uncaptioned) > _MOST_NAMES_SHOWN)
        findings.problems.append(
            f"No caption and no prompt for {', '.join(uncaptioned[:_MOST_NAMES_SHOWN])}{more}. "
            "Put NAME.txt beside each picture, or give the source a `prompt` (--prompt)."
        )
    return pictures


def _mask_problem(picture: Facts, mask: Facts | str) -> str | None:
    if isinstance(mask, str):
        return mask
    if abs(math.log(mask.width * picture.height / (mask.height * picture.width))) > _MASK_ASPECT_TOLERANCE:
        return f"is {mask.width}x{mask.height}, another shape than the picture's {picture.width}x{picture.height}"
    return "is all black, so nothing would be learned. Paint the subject white" if mask.black else None


def _hold_out(subjects: list[Picture], recipe: Recipe) -> tuple[list[Picture], list[Picture]]:
    """Chooses by content, so that a copy of a held-out picture is not trained on and a renaming changes nothing."""
    count = recipe.validation.hold_out if recipe.validation else 0
    if not count:
        return subjects, []
    distinct = {picture.content: picture for picture in reversed(subjects)}
    if count >= len(distinct):
        raise BadInput(
            f"validation.hold_out is {count}, which leaves none of the {len(distinct)} pictures to train on.",
            "Hold out fewer.",
        )
    ranked = sorted(distinct, key=lambda content: derive_seed(recipe.seed, "hold out", content))
    taken = {content: distinct[content] for content in ranked[:count]}
    return [picture for picture in subjects if picture.content not in taken], list(taken.values())


def _examples(pictures: list[Picture]) -> tuple[Example, ...]:
    return tuple(example for picture in pictures for example in picture.examples)


def _raise_problems(problems: list[str]) -> None:
    problems = list(dict.fromkeys(problems))
    if problems:
        lines = problems[:MOST_PROBLEMS_SHOWN]
        lines += [f"... and {len(problems) - len(lines):,} more."] * (len(problems) > len(lines))
        count = "a problem" if len(problems) == 1 else f"{len(problems):,} problems"
        raise BadInput("\n  ".join([f"The data has {count}:", *lines]), "Correct that and run again.")
