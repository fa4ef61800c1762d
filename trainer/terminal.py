"""Messages and progress bars. All go to standard error; only `results` goes to standard output."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

# Markup is off because messages quote captions and file names.
console = Console(stderr=True, markup=False, emoji=False, highlight=False)
results = Console(markup=False, emoji=False, highlight=False)

_SECRET = re.compile(r"\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/\s@]+(?=@)")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_LOG_LINES = 30


def printable(text: str) -> str:
    """Hides access tokens, and the control characters with which a caption could drive the terminal."""
    return _CONTROL.sub("\ufffd", _SECRET.sub("[hidden]", text))


def say(text: str, style: str | None = None) -> None:
    console.print(printable(text), style=style, soft_wrap=True)


def warn(text: str) -> None:
    say(f"Warning: {text}", "yellow")


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `advance(count=1, note="")`. Without a terminal, the bar is logged as a line now and then."""
    bar = Progress(
        TextColumn(title, markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        disable=total <= done,
        speed_estimate_period=600,
        redirect_stdout=False,
    )
    task = bar.add_task(title, total=total, completed=done, note="")
    last_logged = time.monotonic()

    def advance(count: int = 1, note: str = "") -> None:
        nonlocal last_logged
        bar.update(task, advance=count, note=note)
        if not console.is_terminal and time.monotonic() - last_logged > _SECONDS_BETWEEN_LOG_LINES:
            last_logged = time.monotonic()
            console.print(bar.get_renderable())

    with bar:
        yield advance
