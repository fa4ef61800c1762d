import subprocess
import sys

import pytest
from harness import ROOT

WITHOUT_TORCH = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('trainer', run_name='__main__')"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--help"], 0, "preflight"),
        (["sample", "--help"], 0, "--dry-run"),
        (["train", "flux_lora", "lora.rnak=4"], 2, "Did you mean `rank`"),
        (["preflight", "flux_lora_prodigy", "optimizer.lr=1e-4"], 2, "would learn nothing"),
    ],
)
def test_help_and_recipe_errors_need_no_torch(arguments, status, message):
    result = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, message in result.stdout + result.stderr) == (status, True), result.stderr
    assert "Traceback" not in result.stderr
