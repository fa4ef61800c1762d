"""Checking that the launcher started what was asked for, and finding this process's device."""

import argparse
import os
import re
from pathlib import Path

import psutil
import torch
from ruamel.yaml import YAML

from trainer.errors import BadInput
from trainer.preflight.machine import wants_gpu


def local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def own_device() -> torch.device:
    parent = psutil.Process().parent()
    check_process_count(parent.cmdline() if parent else [], int(os.environ.get("WORLD_SIZE", "1")))
    if not wants_gpu():
        return torch.device("cpu")
    if local_processes() > torch.cuda.device_count():
        raise BadInput(
            f"{local_processes()} processes were launched on a machine with {torch.cuda.device_count()} GPUs.",
            "Set --num_processes to the number of GPUs.",
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))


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
