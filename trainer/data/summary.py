"""What will be trained, in a few lines for the terminal and the report."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from trainer.data.captions import alternatives, clean
from trainer.data.class_images import ClassImage
from trainer.data.example import Example, Findings
from trainer.data.walk import some

_CAPTIONS_COUNTED_AT_ONCE = 256


class Picture(NamedTuple):
    """A checked picture, with its example at each resolution."""

    examples: tuple[Example, ...]
    content: str
    has_caption: bool
    has_mask: bool
    prompt: str | None

    @property
    def name(self) -> str:
        return self.examples[0].name

    @property
    def caption(self) -> str:
        return self.examples[0].caption


@dataclass(frozen=True)
class DataSummary:
    pictures: int = 0
    rows_per_epoch: int = 0
    buckets: dict[str, int] = field(default_factory=dict)
    captions_from_files: int = 0
    example_caption: str = ""
    masked: int | None = None
    class_pictures: int = 0
    missing_class_pictures: int = 0
    class_prompts: dict[str, int] = field(default_factory=dict)
    held_out: int = 0
    with_references: int = 0
    unaligned: list[str] = field(default_factory=list)
    upscaled: list[str] = field(default_factory=list)
    duplicates: list[list[str]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        """The summary for people, a fact a line."""
        pictures = f"Pictures: {self.pictures:,}"
        if self.rows_per_epoch != self.pictures:
            pictures += f" ({self.rows_per_epoch:,} images an epoch)"
        from_prompt = self.pictures - self.captions_from_files
        lines = [
            pictures,
            "Buckets: " + ", ".join(f"{bucket} ({count:,})" for bucket, count in self.buckets.items()),
            f"Captions: {self.captions_from_files:,} from files, {from_prompt:,} from the prompt",
            f"A finished caption: {self.example_caption}",
        ]
        if self.with_references:
            lines.append(f"Pictures with references: {self.with_references:,} of {self.pictures:,}")
        if self.masked is not None:
            lines.append(f"Masks: {self.masked:,} of {self.pictures:,} pictures; the others are learned whole")
        if self.class_pictures or self.missing_class_pictures:
            lines.append(f"Class images: {self.class_pictures:,} found, {self.missing_class_pictures:,} to generate")
        if len(self.class_prompts) == 1:
            lines.append(f"Class prompt: {next(iter(self.class_prompts))}")
        elif self.class_prompts:
            counted = [f"{prompt} ({count:,})" for prompt, count in self.class_prompts.items()]
            lines.append(f"Class prompts: {some(counted, '; ')}")
        if self.held_out:
            lines.append(f"Held out for validation: {self.held_out:,}")
        lists = {
            "Upscaled, being smaller than their bucket": self.upscaled,
            "References of another shape than their picture, so cropped on their own": self.unaligned,
            "Duplicates": [some(names, " = ") for names in self.duplicates],
            "Skipped": self.skipped,
        }
        return lines + [f"{title}: {some(names)}" for title, names in lists.items() if names] + self.notes


class _HasExamples(Protocol):
    @property
    def subjects(self) -> Sequence[Example]: ...
    @property
    def priors(self) -> Sequence[Example]: ...
    @property
    def held_out(self) -> Sequence[Example]: ...


def cut_captions(
    catalog: _HasExamples, counters: Mapping[str, tuple[Callable[[list[str]], list[int]], int]]
) -> list[str]:
    """A line for each encoder that cuts a caption short. `counters` gives each one's token counter and limit."""
    caption_of = {e.name: alternatives(e.caption) for e in (*catalog.subjects, *catalog.priors, *catalog.held_out)}
    texts = list(dict.fromkeys(text for each in caption_of.values() for text in each))
    lines = []
    for encoder, (count_tokens, limit) in counters.items():
        tokens: dict[str, int] = {}
        for start in range(0, len(texts), _CAPTIONS_COUNTED_AT_ONCE):
            batch = texts[start : start + _CAPTIONS_COUNTED_AT_ONCE]
            tokens.update(zip(batch, count_tokens(batch), strict=True))
        if cut := [name for name, each in caption_of.items() if any(tokens[text] > limit for text in each)]:
            lines.append(
                f"{encoder} reads {limit} tokens and cuts {len(cut):,} of {len(caption_of):,} captions "
                f"(the longest has {max(tokens.values()):,}): {some(cut)}"
            )
    return lines


def summarize(
    subjects: list[Picture],
    priors: list[Picture],
    held_out: list[Picture],
    to_draw: Sequence[ClassImage],
    masked_loss: bool,
    findings: Findings,
) -> DataSummary:
    """Counts what was read, and finds duplicates and upscaled pictures."""
    examples = [example for picture in subjects for example in picture.examples]
    copies = defaultdict(list)
    for picture in subjects + priors + held_out:
        copies[picture.content].append(picture.name)
    trained = {picture.content for picture in subjects}
    notes = list(dict.fromkeys(findings.notes))
    if leaked := [picture.name for picture in held_out if picture.content in trained]:
        notes.append(f"Validation cannot show overfitting on pictures that are also trained on: {some(leaked)}")
    shown = next((picture for picture in subjects if picture.has_caption), subjects[0])
    class_prompts = Counter([picture.caption for picture in priors] + [clean(image.prompt) for image in to_draw])
    return DataSummary(
        pictures=len(subjects),
        rows_per_epoch=sum(example.repeats for example in examples),
        buckets={str(bucket): count for bucket, count in sorted(Counter(e.bucket for e in examples).items())},
        captions_from_files=sum(picture.has_caption for picture in subjects),
        example_caption=alternatives(shown.caption)[0],
        masked=sum(picture.has_mask for picture in subjects) if masked_loss else None,
        class_pictures=len(priors),
        missing_class_pictures=len(to_draw),
        class_prompts=dict(class_prompts.most_common()),
        held_out=len(held_out),
        with_references=sum(bool(picture.examples[0].references) for picture in subjects),
        unaligned=list(dict.fromkeys(r.name for e in examples for r in e.references if r.size != e.size)),
        upscaled=[picture.name for picture in subjects if any(map(is_upscaled, picture.examples))],
        duplicates=[names for names in copies.values() if len(names) > 1],
        skipped=list(dict.fromkeys(findings.skipped)),
        notes=notes,
    )


def is_upscaled(example: Example) -> bool:
    return example.size[0] < example.bucket.width or example.size[1] < example.bucket.height
