"""What has to be settled before torch starts. Nothing here imports it."""

import os
import platform
import re
import sys

from trainer.files import user_cache

_IS_WSL = "microsoft" in platform.release().lower()
_SUPPORTS_EXPANDABLE_SEGMENTS = sys.platform == "linux" and not _IS_WSL
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
"""In the order in which torch looks for them."""


def configure_environment() -> None:
    """Sets what the user has not."""
    # Segments that grow in place leave little memory stranded between tensors.
    if _SUPPORTS_EXPANDABLE_SEGMENTS and _allocator_settings() is None:
        os.environ[_ALLOCATOR_VARIABLES[0]] = "expandable_segments:True"
    # The compiler's own choice is the temporary folder, which a restart empties.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(user_cache() / "compiled"))


def hide_gpus() -> None:
    """For a helping process, in which importing a library must not take memory on a card."""
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"


def has_expandable_segments() -> bool:
    """Under the settings that a run started here would have."""
    settings = _allocator_settings()
    if not _SUPPORTS_EXPANDABLE_SEGMENTS or settings is None:
        return _SUPPORTS_EXPANDABLE_SEGMENTS
    compact = re.sub(r"\s", "", settings)
    return "expandable_segments:True" in compact and "backend:cudaMallocAsync" not in compact


def _allocator_settings() -> str | None:
    return next((os.environ[name] for name in _ALLOCATOR_VARIABLES if name in os.environ), None)
