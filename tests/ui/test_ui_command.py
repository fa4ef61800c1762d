import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import pytest
from harness import ROOT
from ui_helpers import serving

from trainer.ui import server
from trainer.ui.folders import Folders
from trainer.ui.guard import Access, is_loopback


def test_without_the_extra_it_says_how_to_get_it(fitbooth, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    result = fitbooth("ui")
    assert (result.status, "needs uvicorn, from the extra fitbooth[ui]" in result.err) == (2, True)


def test_a_folder_that_is_not_there_is_refused(fitbooth):
    result = fitbooth("ui", "phtoos")
    assert (result.status, "phtoos is not a folder" in result.err) == (2, True)


def test_a_taken_port_is_refused_if_it_was_asked_for_and_otherwise_passed_over(fitbooth, monkeypatch):
    with server.listen("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        result = fitbooth("ui", "--port", port)
        assert (result.status, f"Port {port} is in use" in result.err) == (2, True)
        monkeypatch.setattr(server, "USUAL_PORTS", [port, 0])
        with server.listen("127.0.0.1", None) as other:
            assert other.getsockname()[1] != port


def test_any_other_address_than_loopback_prints_its_token_and_a_warning(home, capsys):
    assert [is_loopback(host) for host in ("127.0.0.1", "::1", "0.0.0.0", "::", "10.0.0.2")] == [True] * 2 + [False] * 3
    server.announce("http://localhost:7870/", Access(is_public=True, token="abc"), Folders([home]))
    printed = capsys.readouterr().err
    assert "is at http://localhost:7870/?token=abc" in printed and "not encrypted" in printed


@pytest.mark.slow
def test_an_installed_wheel_serves_its_own_files_without_torch(tmp_path, home):
    clone, site = tmp_path / "clone", tmp_path / "site"
    for folder in ("trainer", "recipes"):
        shutil.copytree(ROOT / folder, clone / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=clone, check=True, capture_output=True)
    with zipfile.ZipFile(next(clone.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    shutil.rmtree(clone)
    shutil.copytree(ROOT / "tests/fixtures/run-v1", home / "old")
    with (site / "trainer/ui/static/page.css").open("a") as style:
        style.write("/* the wheel's */")

    environment = os.environ | {"PYTHONPATH": str(site)}
    with serving(home, environment=environment) as (address, process), httpx.Client(trust_env=False) as client:
        waiting, texts = ["/", "/run?path=old"], {}
        while waiting:
            if (name := waiting.pop()) not in texts:
                answer = client.get(address + name)
                assert answer.status_code == 200, name
                texts[name] = answer.text
                assert not re.search(r"""(src|href)="(https?:)?//|url\(["']?http|from ["']http""", answer.text), name
                waiting += re.findall(r'"(/static/[\w/.-]+|/pictures|/new)"', answer.text)
                waiting += [f"{Path(name).parent}/{each}" for each in re.findall(r'from "\./([\w.-]+)"', answer.text)]
        assert {"/pictures", "/new", "/static/live.js", "/static/report.css"} < texts.keys()
        assert texts["/static/page.css"].endswith("/* the wheel's */")
        assert not any("libtorch" in each.path for each in process.memory_maps())
