"""Which cards a process may use, by the names in its environment. Nothing here imports torch."""

import os
from collections.abc import Mapping

_VISIBLE = "CUDA_VISIBLE_DEVICES"
ONLY_CARD = "0"
"""Also stands for the CPU of a machine with no card, and for cards that cannot be counted without torch."""


def card_names() -> list[str]:
    return _named(os.environ) or ([] if _VISIBLE in os.environ else _counted()) or [ONLY_CARD]


def environment_for(card: str) -> dict[str, str]:
    """This process's, changed so that a child computes on that card."""
    return {**os.environ, _VISIBLE: card} if len(card_names()) > 1 else dict(os.environ)


def environment_without_cards() -> dict[str, str]:
    """This process's, changed so that a child can take no memory on any card."""
    return {**os.environ, _VISIBLE: "-1"}


def card_of(environment: Mapping[str, str]) -> str | None:
    """The card on which a process with this environment computes. None if it keeps off this machine's cards."""
    rank, named = int(environment.get("LOCAL_RANK", "0")), _named(environment)
    if named:
        return named[rank % len(named)]
    if _VISIBLE in environment or environment.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes"):
        return None if _counted() else ONLY_CARD
    return str(rank)


def _named(environment: Mapping[str, str]) -> list[str]:
    return [name for name in environment.get(_VISIBLE, "").replace(" ", "").split(",") if name not in ("", "-1")]


def _counted() -> list[str]:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        return [str(index) for index in range(pynvml.nvmlDeviceGetCount())]
    finally:
        pynvml.nvmlShutdown()
