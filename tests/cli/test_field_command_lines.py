import shlex
from pathlib import Path

import pytest
from field_reports import FLAGS, SCRIPTS
from harness import learned, metrics, photos, trained_weights

from trainer.run import training


@pytest.mark.parametrize(
    ("index", "family", "more"),
    [(0, "flux1-dev", ""), (1, "flux1-dev", "--report_to tensorboard"), (2, "sd21", "--num_class_images 1")],
    ids=["flux at batch 2 with its text encoder", "flux with prodigy", "sd2 full fine-tune with class images"],
)
@pytest.mark.slow
def test_a_command_line_from_the_field_trains(fitbooth, tiny, monkeypatch, index, family, more):
    monkeypatch.setattr(training, "check_hub", lambda hub: None)
    monkeypatch.setattr(training, "upload", lambda folder, hub: "a stand-in")
    photos(Path("sks"), 3, captions=False)
    flags = shlex.split(f"{FLAGS[index]} {more} --instance_data_dir sks --output_dir run --resolution 16")
    flags += ["--max_train_steps", 2, "--pretrained_model_name_or_path", tiny(family)]
    result = fitbooth("script", SCRIPTS[index], *flags, *["--max_sequence_length", 16] * (family == "flux1-dev"))
    assert result.status == 0, result.err
    assert [line["step"] for line in metrics(Path("run"))] == [1, 2]
    assert learned(trained_weights(Path("run")), tiny(family) if index == 2 else None) > 0
