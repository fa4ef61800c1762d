from types import SimpleNamespace

import psutil
import pynvml
import pytest
import torch

from trainer.errors import BadInput
from trainer.preflight.cards import GIB, named_card
from trainer.preflight.target import described_target, present_target
from trainer.recipe.schema import Memory


@pytest.mark.parametrize(
    ("typed", "size", "bf16"),
    [
        *[("rtx3060", 12, True), ("4060 ti", 16, True), ("NVIDIA GeForce RTX 3090", 24, True), ("4090", 24, True)],
        *[("RTX-5090", 32, True), ("Tesla T4", 16, False), ("v100", 32, False), ("L4", 24, True)],
        *[("a100", 80, True), ("H100", 80, True)],
    ],
)
def test_cards_are_found_as_people_type_them(typed, size, bf16):
    card = named_card(typed)
    assert (card.size, card.bf16) == (size, bf16)
    assert 0.9 * size < card.usable < size


def test_an_unknown_card_gets_a_suggestion():
    with pytest.raises(BadInput, match="Did you mean RTX 3060"):
        named_card("RTX 3060s")


@pytest.mark.parametrize(
    ("vram", "card", "gib"), [(12, None, 11.3), (80, None, 79.15), (9.5, None, 9.5), (2, "cpu", 2)]
)
def test_a_whole_number_is_a_cards_size_and_a_fraction_is_a_budget(vram, card, gib):
    assert described_target(Memory(vram=vram, card=card or "auto")).budget == int(gib * GIB)


def test_free_memory_is_read_at_each_launch_from_the_card_in_use(monkeypatch):
    free = {"GPU-first": 20 * GIB, "GPU-second": 11 * GIB}
    card = {"name": "NVIDIA GeForce RTX 3060", "major": 8, "minor": 6, "total_memory": 12 * GIB}
    properties = [SimpleNamespace(uuid=uuid, **card) for uuid in ("first", "second")]
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80"])
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda uuid: SimpleNamespace(free=free[uuid]))
    assert present_target(Memory(), 1).budget == 11 * GIB
    free["GPU-second"] = 7 * GIB
    assert [present_target(Memory(vram=vram), 1).budget for vram in ("auto", 12, 5.5)] == [7 * GIB, 7 * GIB, 5.5 * GIB]


def test_a_run_never_counts_on_more_ram_than_there_is():
    assert present_target(Memory(ram=9999), None).ram < psutil.virtual_memory().total
    assert described_target(Memory(ram=9999)).ram > 8000 * GIB
    with pytest.raises(BadInput, match="leaves nothing"):
        described_target(Memory(ram=1))
