import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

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


@pytest.mark.slow
def test_importing_the_libraries_asks_the_hub_nothing_and_prints_nothing(tmp_path):
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    code = "from trainer.cli.options import importing\nwith importing(): import bitsandbytes, peft"
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        online = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=os.environ | online, capture_output=True)
        hub.shutdown()
    assert (result.returncode, result.stderr, asked) == (0, b"", [])
