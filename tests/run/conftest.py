import gc

import pytest
from harness import photos
from run_helpers import Job


@pytest.fixture(scope="session", autouse=True)
def cheap_collections():
    """A run collects garbage after each phase. As the command does, leave the libraries' objects out of it."""
    import diffusers.models.transformers.transformer_flux
    import diffusers.models.unets.unet_2d_condition  # noqa: F401
    import peft  # noqa: F401
    import torch.distributed.fsdp  # noqa: F401
    from transformers import AutoTokenizer, CLIPTextModel, T5EncoderModel  # noqa: F401

    gc.collect()
    gc.freeze()


@pytest.fixture
def job(tiny, tmp_path):
    """Five captioned pictures and a tiny Flux, which is the quickest family."""
    return Job(tiny("flux1-dev"), photos(tmp_path / "photos"), tmp_path / "run")
