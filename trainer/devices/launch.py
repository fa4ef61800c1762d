"""Checking that the launcher started what was asked for, and finding this process's device."""

import argparse
import os
import re
from pathlib import Path

import psutil
from ruamel.yaml import YAML

from trainer.devices.cpu.device import Cpu
from trainer.devices.cuda.device import Cuda
from trainer.devices.cuda.driver import usable_cards
from trainer.devices.device import Device
from trainer.errors import BadInput


def local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def gpus() -> list[Device]:
    """Empty when there is none, or the launch asks for the CPU."""
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes"):
        return []
    return [Cuda(index) for index in range(usable_cards())]


def devices_here() -> list[Device]:
    """The GPUs or, with none, the host."""
    return gpus() or [host_device()]


def host_device() -> Device:
    return Cpu()


def own_device() -> Device:
    """This process's, after checking that the launch makes sense."""
    parent = psutil.Process().parent()
    check_process_count(parent.cmdline() if parent else [], int(os.environ.get("WORLD_SIZE", "1")))
    cards = gpus()
    if not cards:
        return host_device()
    if local_processes() > len(cards):
        raise BadInput(
            f"{local_processes()} processes were launched on a machine with {len(cards)} GPUs.",
            "Set --num_processes to the number of GPUs.",
        )
    return cards[int(os.environ.get("LOCAL_RANK", "0"))]


def check_process_count(launcher: list[str], started: int) -> None:
    """`accelerate launch --cpu --num_processes 2`, among others, starts one process and says nothing."""
    if not re.search(r"accelerate\S*[ .-]launch\b", " ".join(launcher[:4])):
        return
    from accelerate.commands.config import default_config_file

    default = None if "--cpu" in launcher else default_config_file
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--num_processes", "--num-processes", type=int)
    parser.add_argument("--config_file", "--config-file", type=Path, default=default)
    flags = parser.parse_known_args(launcher)[0]
    config = YAML(typ="safe").load(flags.config_file) if flags.config_file and flags.config_file.is_file() else {}
    asked = flags.num_processes or int(config.get("num_processes", started))
    if asked > 0 and asked != started:
        raise BadInput(
            f"The launch asked for {asked} processes, but accelerate started {started}.",
            "Use accelerate_configs/multi_gpu.yaml, without --cpu. It also works on a machine with no GPU.",
        )
