"""What kohya, OneTrainer and ai-toolkit keep in a data folder that is not a picture of the subject."""

import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass, field

from trainer.data.pictures import was_drawn_here
from trainer.data.walk import is_picture, stem, suffix

MASK_ENDING = re.compile(r"-masklabel$", re.IGNORECASE)

_CONDITIONING_ENDING = re.compile(r"-condlabel$", re.IGNORECASE)
_CONTACT_SHEET = re.compile(r"contact-sheet-[0-9a-f]{6}\.jpg")
_SAMPLE_ENDING = re.compile(r"-[0-9a-f]{6,}(-\d+)?\.png$")
_CACHE_FOLDERS = ("_latent_cache", "_t_e_cache", "_clip_vision_cache")
_CLASS_FOLDER = re.compile(
    r"(regs?|regulari[sz]ations?)( ?(images?|imgs?|pics|data|data dir|dir|set))?|class ?(images?|imgs?|data|data dir)"
)
_SUBJECT_FOLDER = re.compile(r"img|(instance|train)( ?(images?|imgs?|data|data dir))?")
_MASK_FOLDER = re.compile(r"masks?( ?(images?|imgs?))?")
_CONTROL_FOLDER = re.compile(r"(controls?|cond|conditioning|conditions?|depth|canny)( ?(images?|imgs?|data|\d))?")
_OUTPUT_FOLDERS = ("model", "models", "log", "logs", "output", "outputs", "sample", "samples")
_WEIGHTS_SUFFIXES = (".safetensors", ".ckpt", ".pt")
_ONETRAINER_WORKSPACE = {"backup", "save", "tensorboard"}


@dataclass
class Contents:
    """A folder's files by what they are for. Names are paths from that folder, and values are real paths."""

    pictures: dict[str, str] = field(default_factory=dict)
    others: dict[str, str] = field(default_factory=dict)
    """What is not a picture: captions, tables and anything else."""
    masks: dict[str, str] = field(default_factory=dict)
    """By the name of the mask, less any mask folder that it is in."""
    class_folders: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """What each helper picture or folder is."""


def sort_out(files: dict[str, str], holds_the_subject: bool = True) -> Contents:
    """Tells the pictures to train on from the rest. In a folder of class images, `reg/` is nothing special."""
    tree, contents = _Tree(files), Contents()
    roles = {folder: tree.role(folder, holds_the_subject) for folder in tree.folders}
    for name, path in files.items():
        folder = next((folder for folder in _folders_above(name) if roles[folder]), None)
        if folder is None:
            _place_file(contents, name, path)
        elif is_picture(name):
            contents.left_out[f"{folder}/"] = str(roles[folder])
            if roles[folder] == _MASKS:
                contents.masks[posixpath.join(posixpath.dirname(folder), name[len(folder) + 1 :])] = path
    contents.class_folders = [name[:-1] for name, role in contents.left_out.items() if role == _CLASS_IMAGES]
    return contents


_CLASS_IMAGES = "regularisation images, not the subject"
_MASKS = "masks"


def leave_out_samples(contents: Contents) -> None:
    """Our own samples among the user's photos, unless the user has renamed or captioned them."""
    named = [name for name in contents.pictures if _SAMPLE_ENDING.search(name)]
    captioned = {stem(name) for name in contents.others}
    samples = [name for name in named if not {name, stem(name)} & captioned and was_drawn_here(contents.pictures[name])]
    if len(samples) < len(contents.pictures):
        for name in samples:
            del contents.pictures[name]
            contents.left_out[name] = "a sample that fitbooth drew; rename it to train on it"


def _place_file(contents: Contents, name: str, path: str) -> None:
    if not is_picture(name):
        if suffix(name) != ".npz" and posixpath.basename(name) != "metadata_cache.json":  # kohya's caches
            contents.others[name] = path
    elif MASK_ENDING.search(stem(name)):
        contents.masks[name] = path
    elif _CONDITIONING_ENDING.search(stem(name)):
        contents.left_out[name] = "OneTrainer's conditioning picture"
    elif _CONTACT_SHEET.fullmatch(posixpath.basename(name)):
        contents.left_out[name] = "a contact sheet of samples"
    else:
        contents.pictures[name] = path


class _Tree:
    def __init__(self, files: dict[str, str]) -> None:
        self._children: dict[str, set[str]] = defaultdict(set)
        self._pictures = [name for name in files if is_picture(name)]
        self.folders = {folder for name in files for folder in _folders_above(name)}
        for folder in self.folders:
            self._children[posixpath.dirname(folder)].add(_words(folder))
        self._with_weights = {posixpath.dirname(name) for name in files if suffix(name) in _WEIGHTS_SUFFIXES}

    def role(self, folder: str, holds_the_subject: bool) -> str | None:
        """What a folder is, if not more pictures. A common word counts only with a second sign."""
        name, parent = _words(folder), posixpath.dirname(folder)
        siblings = self._children[parent]
        if posixpath.basename(folder) == "_controls":
            return "ai-toolkit's control pictures"
        if posixpath.basename(folder) in _CACHE_FOLDERS:
            return "ai-toolkit's cache"
        if holds_the_subject and _CLASS_FOLDER.fullmatch(name):
            return _CLASS_IMAGES
        if holds_the_subject and name == "class" and any(map(_SUBJECT_FOLDER.fullmatch, siblings)):
            return _CLASS_IMAGES
        if name in _OUTPUT_FOLDERS and self._is_kohya_project(parent):
            return "kohya's output"
        if name in ("sample", "samples") and (parent in self._with_weights or siblings & _ONETRAINER_WORKSPACE):
            return "another trainer's samples"
        if _MASK_FOLDER.fullmatch(name) and self._mirrors_other_pictures(folder):
            return _MASKS
        if _CONTROL_FOLDER.fullmatch(name) and self._mirrors_other_pictures(folder):
            return "control pictures"
        return None

    def _is_kohya_project(self, folder: str) -> bool:
        subjects = re.compile(rf"{re.escape(posixpath.join(folder, ''))}(img|images?)/\d+_[^/]*", re.IGNORECASE)
        return any(map(subjects.fullmatch, self.folders))

    def _mirrors_other_pictures(self, folder: str) -> bool:
        """Whether most of its pictures are named like pictures outside it."""
        inside, outside = [], set()
        for picture in self._pictures:
            name = MASK_ENDING.sub("", stem(posixpath.basename(picture))).casefold()
            if picture.startswith(f"{folder}/"):
                inside.append(stem(name) if is_picture(name) else name)
            else:
                outside.add(name)
        return 2 * sum(name in outside for name in inside) > len(inside)


def _folders_above(name: str) -> list[str]:
    """From the outermost to the nearest."""
    parts = name.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts))]


def _words(path: str) -> str:
    return re.sub(r"[\s_-]+", " ", posixpath.basename(path).casefold())
