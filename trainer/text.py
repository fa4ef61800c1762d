"""Text that is safe to show."""

import re

_SECRET = re.compile(r"\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/\s@]+(?=@)")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Hides access tokens, and the control characters with which a caption could drive the terminal."""
    return _CONTROL.sub("\ufffd", _SECRET.sub("[hidden]", text))


def first_line(error: BaseException) -> str:
    """Of a library's error, which may run to pages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
