import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import functools
import gc
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

gc.set_threshold(200_000)  # as the command does
# Autograd counts devices at its first use. After a trace, a CUDA build would count a fake one and then forbid forks.
torch.ones((), requires_grad=True).backward()

LONGEST_FILES = ("test_full_size_flux", "test_full_size_sd", "test_it_learns", "test_run_launches", "test_accuracy")


def pytest_collection_modifyitems(items):
    """The longest files start first, so that the workers finish together."""
    items.sort(key=lambda item: item.path.stem not in LONGEST_FILES)


@pytest.fixture(scope="session", autouse=True)
def private_user_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("user-cache"))


@pytest.fixture(autouse=True)
def quick_collections():
    """A run collects garbage between phases, and scanning the libraries' objects would take longer than training."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("sdxl") is the folder of a tiny model with random weights. Do not change it."""

    @functools.cache
    def folder(architecture):
        from trainer.models.saving import save_pipeline
        from trainer.models.synthetic import known_family, random_model

        path = tmp_path_factory.mktemp("models") / architecture
        save_pipeline(random_model(known_family(architecture, "tiny")), path)
        return path

    return folder


@pytest.fixture
def fitbooth(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, in tmp_path, and returns its status and output."""
    from trainer.cli.main import main

    def command(*arguments):
        capsys.readouterr()
        with (
            mock.patch.object(sys, "argv", ["fitbooth", *map(str, arguments)]),
            mock.patch.dict(os.environ),
            pytest.raises(SystemExit) as exit,
        ):
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=exit.value.code, out=out, err=err)

    monkeypatch.chdir(tmp_path)
    return command
