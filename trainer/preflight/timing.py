"""Rough seconds from traced work and a card's rates. Good for ranking plans; only a guide to the clock."""

from trainer.preflight.cards import Card
from trainer.preflight.usage import Work

_EFFICIENCY = 0.7
_SECONDS_PER_OPERATOR = 15e-6
_DISK_GBPS = 2.0
_UNHIDDEN_SHARE = 0.25
_STREAMING_OVERHEAD = 1.05


def seconds(work: Work, card: Card, precision: str, streamed_bytes: float = 0, from_disk: bool = False) -> float:
    tflops = card.fp32_tflops if precision == "fp32" else card.half_tflops
    busy = (work.flops / (tflops * 1e12) + work.bytes_moved / (card.memory_gbps * 1e9)) / _EFFICIENCY
    launching = work.operators * _SECONDS_PER_OPERATOR
    copying = work.bytes_copied / (card.link_gbps * 1e9)
    streaming = streamed_bytes / (1e9 * min(card.link_gbps, _DISK_GBPS if from_disk else card.link_gbps))
    if card.is_cpu:
        return busy + launching + copying + streaming
    # Launches and streamed copies overlap the arithmetic, though never perfectly.
    overlapped = max(busy, launching, streaming) + _UNHIDDEN_SHARE * (launching + streaming)
    return (overlapped + copying) * (_STREAMING_OVERHEAD if streamed_bytes else 1)
