"""Rough seconds from traced work and a card's rates. Good for ranking plans; only a guide to the clock."""

from trainer.devices.cards import Card
from trainer.preflight.trace.usage import Cost

_EFFICIENCY = 0.7
_SECONDS_PER_OPERATOR = 15e-6
_ASSUMED_DISK_GBPS = 2.0
_UNHIDDEN_SHARE = 0.25
_STREAMING_OVERHEAD = 1.05


def disk_gbps(card: Card) -> float:
    return card.calibration.disk_gbps or _ASSUMED_DISK_GBPS


def seconds(cost: Cost, card: Card, precision: str, streamed_bytes: float = 0, from_disk: bool = False) -> float:
    tflops = card.fp32_tflops if precision == "fp32" else card.half_tflops
    multiplying = (cost.flops - cost.int8_flops - cost.fp8_flops) / tflops
    multiplying += cost.int8_flops / (card.int8_tops or tflops) + cost.fp8_flops / (card.fp8_tflops or tflops)
    busy = (multiplying / 1e12 + cost.bytes_moved / (card.memory_gbps * 1e9)) / _EFFICIENCY
    launching = cost.operators * _SECONDS_PER_OPERATOR
    copying = cost.bytes_copied / (card.link_gbps * 1e9)
    streaming = streamed_bytes / (1e9 * min(card.link_gbps, disk_gbps(card) if from_disk else card.link_gbps))
    if not card.backend.queues_work:
        return busy + launching + copying + streaming
    # Launches and streamed copies overlap the arithmetic, though never perfectly.
    overlapped = max(busy, launching, streaming) + _UNHIDDEN_SHARE * (launching + streaming)
    modelled = (overlapped + copying) * (_STREAMING_OVERHEAD if streamed_bytes else 1)
    return modelled * (card.calibration.time_factor or 1)
