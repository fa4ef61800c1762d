"""The flags of three command lines that failed for their users under the diffusers scripts."""

import re
from pathlib import Path

import pytest

CASES = Path(__file__).parents[2] / "shared/cases.md"
SCRIPTS = ["train_dreambooth_lora_flux.py", "train_dreambooth_lora_flux.py", "train_dreambooth.py"]


def field_report(index):
    if not CASES.exists():
        pytest.skip("needs the field reports")
    return re.findall(r"```\n(.*?)```", CASES.read_text("utf-8"), re.S)[index]
