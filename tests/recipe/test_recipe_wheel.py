import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_a_wheel_has_one_top_level_package_and_finds_its_recipes_by_name(tmp_path):
    clone, site = tmp_path / "clone", tmp_path / "site"
    for folder in ("trainer", "recipes"):
        shutil.copytree(ROOT / folder, clone / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=clone, check=True, capture_output=True)
    with zipfile.ZipFile(next(clone.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["trainer"]
    sources = {path.relative_to(clone) for path in (clone / "trainer").rglob("*.*")}
    assert [path for path in sources if path.suffix != ".md" and not (site / path).exists()] == []

    names = [path.stem for path in (ROOT / "recipes").glob("*.yaml")]
    read = (
        "import sys; from trainer.recipe.reader import find_recipe, read_recipe\n"
        "for name in sys.argv[1:]: read_recipe(name, ['model=mine']); print(find_recipe(name))"
    )
    environment = os.environ | {"PYTHONPATH": str(site)}
    found = subprocess.check_output([sys.executable, "-c", read, *names], cwd=tmp_path, env=environment, text=True)
    assert len(names) > 1
    assert [Path(line).is_relative_to(site) for line in found.splitlines()] == [True] * len(names)
