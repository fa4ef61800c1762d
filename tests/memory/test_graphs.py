"""Graph replay's bookkeeping. CUDA's capture itself runs only in the GPU checks."""

from harness import assert_identical, photos, run


def test_replayed_passes_read_each_new_batch(tiny, tmp_path, monkeypatch):
    captured = []

    def capture(run_pass, inputs):
        captured.append(inputs["noise"].shape)
        return lambda: run_pass(inputs)  # like a graph, it sees only the tensors that it was captured with

    monkeypatch.setattr("trainer.engine.trainee.CudaCapture", lambda: capture)
    subjects = photos(tmp_path / "sks", 4, sizes=((32, 32), (48, 24)))
    sections = {"data": {"resolution": 24}, "train": {"steps": 8}}
    replayed = run(tiny("sd15"), subjects, tmp_path / "graphs", **sections, memory={"cuda_graphs": True})
    assert_identical(run(tiny("sd15"), subjects, tmp_path / "plain", **sections), replayed)
    assert len(captured) == len(set(captured)) == 2
