"""A table can name any file as a picture. Commands that the page starts keep to the page's folders all the same."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

_VARIABLE = "FITBOOTH_READS_UNDER"


def confine_children(folders: Sequence[Path]) -> None:
    """For every process that this one starts from now on."""
    os.environ[_VARIABLE] = json.dumps(list(map(str, folders)))


def may_read(path: str) -> bool:
    """Links are followed. What the hub's libraries have downloaded or unpacked may always be read."""
    if _VARIABLE not in os.environ:
        return True
    import datasets.config
    import huggingface_hub.constants

    caches = (datasets.config.HF_DATASETS_CACHE, huggingface_hub.constants.HF_HUB_CACHE)
    place = Path(os.path.realpath(path))
    return any(place.is_relative_to(os.path.realpath(each)) for each in (*json.loads(os.environ[_VARIABLE]), *caches))
