"""A picture on its way from a source to a training example."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from trainer.data.buckets import Bucket


class Stored(Protocol):
    """Where a picture's bytes are. Safe to use from several threads."""

    def open(self) -> BinaryIO: ...

    def identity(self) -> tuple[str, str]:
        """Where it is, and a stamp that changes with its content. Reads none of that content."""


class Reference(NamedTuple):
    """A picture that an edit model is shown, beside the one that it learns to draw."""

    name: str
    picture: Stored


@dataclass(frozen=True, slots=True)
class Entry:
    """A picture as its source lists it, not yet decoded. `caption` is None when it has none of its own."""

    name: str
    picture: Stored
    mask: Stored | None
    caption: str | None
    prompt: str | None
    repeats: int
    references: tuple[Reference, ...] = ()
    caption_file: str | None = None
    """The path of the file or table that a folder keeps its caption in."""


@dataclass(frozen=True, slots=True)
class Example:
    """One picture at one resolution."""

    name: str
    digest: str
    caption: str
    size: tuple[int, int]
    bucket: Bucket
    repeats: int
    picture: Stored = field(compare=False, repr=False)
    mask: Stored | None = field(default=None, compare=False, repr=False)
    references: tuple["Example", ...] = ()
    """Each is framed and encoded as an example is. `digest` covers them."""

    @property
    def key(self) -> tuple[str, str, int, int, int]:
        """All that decides what is learned from it."""
        return self.digest, self.caption, self.repeats, self.bucket.width, self.bucket.height


@dataclass
class Findings:
    """What reading the sources turned up. Problems stop the run; the rest goes into the summary."""

    problems: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    class_folders: list[Path] = field(default_factory=list)
    """Regularisation folders met inside a source."""
