"""Compiled blocks, through a backend that traces as the real one does but generates no code."""

import pytest
import torch
from harness import assert_same_weights, photos, run
from torch._dynamo.testing import CompileCounterWithBackend

LEVERS = {"checkpointing": 3, "keep_attention": True, "streamed_blocks": "all", "precompute_modulation": True}


@pytest.fixture
def compiled(monkeypatch):
    counter, real = CompileCounterWithBackend("eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: real(function, backend=counter))
    yield counter
    torch._dynamo.reset()


def test_compiling_composes_with_the_levers_and_stops_once_it_has_seen_the_buckets(tiny, tmp_path, compiled):
    subjects = photos(tmp_path / "sks", 2, sizes=((32, 32), (48, 24)))

    def train(name, steps, **memory):
        sections = {"data": {"resolution": 24}, "lora": {"targets": ["to_q", "ff.net.2"]}, "train": {"steps": steps}}
        return run(tiny("flux1-dev"), subjects, tmp_path / name, memory=memory, **sections)

    train("compiled", 4, compile=True, **LEVERS)
    graphs = compiled.frame_count
    assert graphs > 1
    assert_same_weights(train("eager", 10), train("compiled", 10, compile=True, **LEVERS))
    assert compiled.frame_count == graphs


def test_without_a_compiler_the_run_goes_on_and_says_so(tiny, tmp_path, monkeypatch, capsys):
    def missing(graph, inputs):
        raise RuntimeError("No working C++ compiler found")

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: real(function, backend=missing))
    subjects = photos(tmp_path / "sks", 1)
    weights = run(tiny("sd15"), subjects, tmp_path / "asked", memory={"compile": True})
    assert "Training without compiling" in capsys.readouterr().err
    assert_same_weights(weights, run(tiny("sd15"), subjects, tmp_path / "eager"))
