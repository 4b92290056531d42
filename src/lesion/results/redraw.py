"""Draw a saved result's report again, whole or not at all, and lose nothing that a user wrote."""

import os
import shutil
import uuid
from itertools import count
from pathlib import Path

from lesion.errors import LesionError, first_line
from lesion.report.page import render
from lesion.report.seal import is_sealed
from lesion.results.result import Result, load_result
from lesion.results.storage import INDEX, REPORT


def redraw(folder: Path, out: Path | None = None) -> tuple[Result, Path, Path | None]:
    """Write the report into the result's folder, or to the file `out`.

    Gives the result, the report's path, and where the earlier report is now if it may have been edited.
    """
    result = load_result(folder)
    page, path = _draw(result, folder).encode(), out or folder / REPORT
    remedy = "Choose another file" if out else "Pass --out FILE to write the report elsewhere"
    try:
        if path.is_symlink() or (path.exists() and not path.is_file()):
            raise LesionError(f"{path} is a folder or a link, not a report. {remedy}.")
        old = path.read_bytes() if path.exists() else None
        if old == page:
            return result, path, None
        edited = old is not None and not is_sealed(old)
        if edited and out:
            raise LesionError(f"{path} is not a report as lesion drew it, and would be lost. {remedy}.")
        if old is not None and not os.access(path, os.W_OK):  # A rename would not ask.
            raise LesionError(f"{path} is read-only. {remedy}.")
        return result, path, _replace(path, page, keep=edited)
    except OSError as error:
        raise LesionError(f"Cannot write {path}: {error.strerror or error}. {remedy}.") from error


def _draw(result: Result, folder: Path) -> str:
    try:
        return render(result)
    except (LesionError, MemoryError):
        raise
    except Exception as error:  # An edited value can fail in any way, in a figure or in a template.
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise LesionError(
            f"{folder} cannot be drawn ({cause}). If {INDEX} or a table was edited, restore it. "
            "If a later release of lesion saved it, upgrade."
        ) from error


def _replace(path: Path, content: bytes, *, keep: bool) -> Path | None:
    """With `keep`, the old file is moved aside, and this gives its new name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft, kept = path.with_name(f".{uuid.uuid4().hex}.partial"), None
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)  # A private report stays private.
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if keep:
            names = (path.with_stem(f"{path.stem}.old{n if n > 1 else ''}") for n in count(1))
            kept = path.rename(next(name for name in names if not os.path.lexists(name)))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return kept
