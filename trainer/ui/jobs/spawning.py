"""Starting this same fitbooth in another process."""

import os
import site
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

import trainer
from trainer.ui.jobs import files
from trainer.ui.jobs.files import JobFiles


def python_running(module: str) -> list[str]:
    """With -P, a .py file among the user's pictures is never imported."""
    return [sys.executable, "-P", "-m", module]


def finding_this_package(environment: Mapping[str, str]) -> dict[str, str]:
    """A clone that is run without being installed is found only from its own folder."""
    home = str(Path(trainer.__file__).parent.parent)
    paths = [os.path.abspath(path) for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path]
    if home not in (*paths, *site.getsitepackages(), site.getusersitepackages()):
        paths.insert(0, home)
    return {**environment, "PYTHONPATH": os.pathsep.join(paths)}


def start_supervisor(job: JobFiles) -> None:
    """Apart from the server's terminal, so that neither Ctrl-C nor closing it reaches the job."""
    flags = 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
    with (job.path / files.LOG).open("ab") as log:
        process = subprocess.Popen(
            [*python_running("trainer.ui.jobs.supervisor"), str(job.path)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=finding_this_package(os.environ),
            start_new_session=True,
            creationflags=flags,
        )
    threading.Thread(target=process.wait, daemon=True).start()
