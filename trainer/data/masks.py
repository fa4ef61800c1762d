"""Which mask belongs to which picture."""

from collections.abc import Sequence
from pathlib import Path

from trainer.data.conventions import MASK_ENDING
from trainer.data.example import Findings
from trainer.data.matching import Companions, match_by_name
from trainer.data.pictures import StoredMask
from trainer.data.walk import is_picture, shown, some, stem, walk


def find_masks(
    pictures: Sequence[str], beside: dict[str, str], folder: Path | None, findings: Findings
) -> dict[str, StoredMask]:
    """By picture. `beside` are the masks among the pictures. Those in `folder` need not repeat their subfolders."""
    files = dict(beside)
    if folder:
        files |= {name: path for name, path in walk(folder, [], findings).items() if is_picture(name)}
    exact = Companions((MASK_ENDING.sub("", stem(name)), name) for name in files)
    mask_of = {picture: name for picture in pictures if (name := exact.of(picture))}
    # A `-masklabel` file left among the pictures is for a picture in its own folder, or for none.
    strays = {
        owner: name
        for owner, name in exact.unused().items()
        if name not in beside or not MASK_ENDING.search(stem(name))
    }
    matches = match_by_name(strays, [picture for picture in pictures if picture not in mask_of], pictures)

    def title(owner: str) -> str:
        return shown(folder, strays[owner]) if folder else strays[owner]

    for owner, rivals in matches.ambiguous.items():
        findings.problems.append(
            f"It is not clear whether the mask {title(owner)} is for {some(rivals, ' or ')}. "
            f"Put it in a subfolder named like the picture's, as {stem(rivals[0])}.png."
        )
    for picture, owners in matches.paths_of.items():
        if len(owners) > 1:
            findings.problems.append(f"{picture} fits the masks {some(list(map(title, owners)), ' and ')}. Keep one.")
        mask_of[picture] = strays[owners[0]]
    if len(mask_of) < len(pictures):
        findings.skipped += [f"{title(owner)} (a mask with no picture)" for owner in matches.unmatched]
    return {picture: StoredMask(files[name]) for picture, name in mask_of.items()}
