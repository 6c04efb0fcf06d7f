"""The errors that users see. Each message gives the place, the cause and the fix."""

import os


class BuildtcError(Exception):
    """Something the user can put right. The command line prints it without a traceback."""


class UsageError(BuildtcError, ValueError):
    """A wrong call: a malformed label, a bad option, an input that the model does not take."""


class ArtifactError(BuildtcError):
    """An artifact is missing, is damaged, or cannot run on this machine."""


class DiskFull(BuildtcError):
    """There was no room to write `path`."""

    def __init__(self, message: str, path: str) -> None:
        super().__init__(message)
        self.path = path


def suggestion(name: str, known: list[str], noun: str) -> str:
    """The sentence that follows "no such name": the nearest known name, or else the first few."""
    import difflib

    if close := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean {close[0]!r}?"
    if not known:
        return f"There are no {noun}."
    return f"The {noun} are: {', '.join(known[:20])}{', ...' if len(known) > 20 else ''}."


def _has_no_current_folder() -> bool:
    try:
        return not os.getcwd()
    except FileNotFoundError:
        return True


def describe(error: BaseException) -> str:
    """One message for our own errors, and for those of the machine. It is valid UTF-8, whatever paths it quotes."""
    message = str(error)
    if isinstance(error, MemoryError):
        message = "out of memory. Use a smaller model, or a smaller -j."
    elif isinstance(error, FileNotFoundError) and not error.filename and _has_no_current_folder():
        message = f"{os.environ.get('PWD', '.')}: the current folder has been deleted. Change to one that exists."
    elif isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}. Check the path, its permissions and the free space."
    elif isinstance(error, OSError) and error.strerror:
        message = f"{error.strerror}. Check the permissions and the free space."
    return message.encode(errors="backslashreplace").decode()
