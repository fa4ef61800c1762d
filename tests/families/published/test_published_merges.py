"""A merge as one file, against the makers' names and diffusers' `from_single_file`."""

import diffusers
import torch
from harness import assert_identical
from safetensors.torch import load_file

from trainer.models.opening import open_model
from trainer.models.original_file import save_original_file


def test_one_file_has_the_makers_layout_and_diffusers_reads_it(described, tiny, tmp_path):
    folder, file = tiny(described.architecture), tmp_path / "one.safetensors"
    model = open_model(str(folder))
    family = model.family
    stored = {name: load_file(next(folder.glob(f"{name}/*.safetensors"))) for name in family.components}
    save_original_file(model, file, {}, {}, [family.denoiser])
    assert_identical(load_file(file), described.single_files(family, stored)["model"])
    kind = getattr(diffusers, family.denoiser_part.class_name)
    loaded = kind.from_single_file(str(file), config=str(folder), subfolder=family.denoiser)
    torch.testing.assert_close(loaded.state_dict(), stored[family.denoiser], rtol=0, atol=0)
