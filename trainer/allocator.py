"""How torch's CUDA allocator behaves on this platform. Nothing here imports torch."""

import os
import platform
import sys

SPILLS_INTO_RAM = sys.platform == "win32" or "microsoft" in platform.release().lower()
"""Windows' driver, which WSL uses too, crawls instead of failing when the card is full."""
HAS_EXPANDABLE_SEGMENTS = sys.platform == "linux" and not SPILLS_INTO_RAM


def configure_allocator() -> None:
    """Before CUDA starts. Segments that grow in place leave little memory stranded between tensors."""
    if HAS_EXPANDABLE_SEGMENTS and "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
