import importlib.metadata
import signal
from functools import partial

from run_helpers import before_calls

from trainer.run import training


def test_the_version_is_the_packages(fitbooth):
    result = fitbooth("--version")
    assert (result.status, result.out) == (0, f"fitbooth {importlib.metadata.version('fitbooth')}\n")


def test_ctrl_c_is_no_error(fitbooth, job):
    with before_calls(training, "open_model", {1}, partial(signal.raise_signal, signal.SIGINT)):
        result = fitbooth("train", job.saved_recipe())
    assert (result.status, result.err) == (1, "Stopped.\nRun the same command to go on.\n")


def test_a_smoke_test_names_no_folder_that_it_deletes(fitbooth, job):
    result = fitbooth("train", job.saved_recipe(), "--smoke")
    assert result.status == 0 and "fitbooth-smoke" not in result.err and "report.html" not in result.err
