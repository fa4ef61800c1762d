"""Waiting for the page's jobs, and leaving none behind."""

import shutil
import time

from trainer.ui.jobs import files


def wait_for(condition, seconds=300):
    """Returns its first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def ended(jobs, job):
    wait_for(lambda: not jobs.get(job.id).is_active)
    return jobs.get(job.id)


def end_jobs():
    for job in files.all_jobs():
        (job.path / files.STOP).touch()
        (job.path / files.KILL).touch()
    wait_for(lambda: not any(job.is_alive() for job in files.all_jobs()))
    shutil.rmtree(files.jobs_folder(), ignore_errors=True)
