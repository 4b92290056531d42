"""Bytes to text. The standard library tells UTF-8 from UTF-16, and other encodings are refused."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from lesion.errors import LesionError, Limit

BYTE_LIMIT = Limit(256 * 2**20, "bytes")


@contextmanager
def opening(path: Path) -> Iterator[None]:
    """Turn the system's errors about this file or folder into messages."""
    try:
        yield
    except FileNotFoundError as error:
        raise LesionError(f"The file {error.filename or path} does not exist.") from None
    except OSError as error:
        raise LesionError(f"{error.filename or path} cannot be read: {error.strerror}.") from None


def read_bytes(path: Path, limit: Limit = BYTE_LIMIT) -> bytes:
    with opening(path), path.open("rb") as file:
        data = file.read(limit.most + 1)
    limit.check(len(data), path)
    return data


def lines(data: bytes, name: str, longest: int = 2**24) -> Iterator[str]:
    """The lines of UTF-8 or UTF-16 text, each with `\\n` as its end, decoded as they are asked for."""
    stream = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data))
    try:
        for number, line in enumerate(iter(partial(stream.readline, longest + 1), ""), 1):
            if len(line) > longest:
                raise LesionError(
                    f"Line {number} of {name} is longer than {longest:,} characters. Shorten it."
                )
            if "\0" in line:
                raise LesionError(f"Line {number} of {name} holds a NUL byte. Save it as text (UTF-8).")
            # A byte order mark also stands mid-file, where two files were joined.
            yield line.lstrip("\ufeff").removesuffix("\x1a")
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, stream.buffer.tell() - len(error.object) + error.start) + 1
        raise LesionError(
            f"Line {line_number} of {name} is not valid UTF-8: the file has an older encoding, or is a "
            'workbook or an archive. Save it as UTF-8, which a spreadsheet calls "CSV UTF-8".'
        ) from None


def start(data: bytes) -> str:
    """Enough of the text to tell its format. A single line may be the whole file."""
    return data[:4096].decode(json.detect_encoding(data), "ignore").lstrip("\ufeff")


def decode(data: bytes, name: str) -> str:
    return "".join(lines(data, name, len(data)))
