"""Errors meant for users, and safe ways to show their values."""


class LesionError(Exception):
    """Bad input, or a model that lesion cannot treat exactly. The message names the cause and the remedy."""


def quote(value: object, limit: int = 60) -> str:
    """Show a user's value in a message: short, on one line, with control characters escaped."""
    if isinstance(value, str):
        return repr(value if len(value) <= limit else value[: limit - 1] + "…")
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def first_line(error: BaseException) -> str:
    """The gist of another library's exception."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def printable(text: str) -> str:
    """Spell out the characters that are invisible, or that would control a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
