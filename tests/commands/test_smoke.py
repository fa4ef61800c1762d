from pathlib import Path

import pytest
from harness import ROOT, photos


@pytest.mark.parametrize("recipe", sorted(path.stem for path in ROOT.glob("recipes/*.yaml")))
def test_every_shipped_recipe_smoke_trains_by_name_and_leaves_nothing(fitbooth, recipe):
    photos(Path("sks"), 2, captions=False, sizes=((64, 64),))
    before = set(Path().rglob("*"))
    result = fitbooth("train", recipe, "--smoke", "--images", "sks", "--prompt", "a sks")
    assert (result.status, "The smoke test passed" in result.err) == (0, True), result.err
    assert set(Path().rglob("*")) == before


def test_a_smoke_test_checks_the_real_pictures(fitbooth):
    (photos(Path("sks"), 2) / "1.png").write_bytes(b"not a picture")
    result = fitbooth("train", "flux_lora", "--smoke", "--images", "sks")
    assert (result.status, "1.png" in result.err) == (2, True)
