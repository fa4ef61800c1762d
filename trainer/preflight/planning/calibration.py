"""What runs have measured on a card that is here, kept in the user's cache for later plans."""

import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError

from trainer.devices.backend import MIB
from trainer.devices.cards import Card
from trainer.devices.launch import devices_here
from trainer.devices.observations import Calibration, Observation
from trainer.files import appearing_whole, user_cache
from trainer.seeds import digest

RUNS_KEPT = 16
MEMORY_KEPT_SECONDS = 30 * 24 * 3600
"""A figure that is too high can refuse the very runs that would supersede it. One too low is found before step 1."""
CONTEXT_HEADROOM = 128 * MIB
"""A context grows as kernels are loaded, and the next run may load others."""

_STORED = TypeAdapter(Observation)


def with_observations(card: Card, observations: Sequence[Observation]) -> Card:
    """With these besides what it has, and their context and link rate in place of the table's."""
    if not observations:
        return card
    calibration = Calibration((*card.calibration.observations, *observations))
    card = replace(card, calibration=calibration)
    if calibration.context_bytes:
        card = replace(card, context_mib=math.ceil((calibration.context_bytes + CONTEXT_HEADROOM) / MIB))
    return replace(card, link_gbps=calibration.link_gbps or card.link_gbps)


def calibrated(card: Card) -> Card:
    """For a card that is here. One that is only named keeps the table's figures, so that its plans can be repeated."""
    observations = []
    for path in _files(card):
        with contextlib.suppress(OSError, ValidationError):
            observation = _STORED.validate_json(path.read_bytes())
            is_old = time.time() - path.stat().st_mtime > MEMORY_KEPT_SECONDS
            observations.append(observation.without_memory() if is_old else observation)
    current = [each.superseded_by(observations[index + 1 :]) for index, each in enumerate(observations)]
    return with_observations(card, current)


def without_records(card: Card) -> Card:
    """As it would be after `records_folder` is deleted. What the present run has measured stays."""
    bare = next((each for device in devices_here() if (each := device.card()).name == card.name), None)
    if bare is None:
        return card
    recorded = calibrated(bare).calibration.observations
    present = [each for each in card.calibration.observations if each not in recorded]
    blank = replace(card, calibration=Calibration(), context_mib=bare.context_mib, link_gbps=bare.link_gbps)
    return with_observations(blank, present)


def remember(card: Card, observation: Observation) -> None:
    """Each has a file of its own, so that runs side by side need no lock."""
    with contextlib.suppress(OSError):
        with appearing_whole(records_folder(card) / f"{time.time_ns()}.json", durable=False) as hidden:
            hidden.write_bytes(_STORED.dump_json(observation))
        for path in _files(card)[:-RUNS_KEPT]:
            path.unlink()


def records_folder(card: Card) -> Path:
    """Another build of torch loads other kernels."""
    return user_cache() / "cards" / digest(card.name, torch.__version__)[:16]


def _files(card: Card) -> list[Path]:
    return sorted(records_folder(card).glob("*.json"))
