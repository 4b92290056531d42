"""Bytes to text, for files saved by any editor."""

import codecs
from pathlib import Path

from charset_normalizer import from_bytes

from lesion.errors import LesionError

MAX_BYTES = 256 * 2**20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BINARY = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"PAR1": "a Parquet file",
    b"\x1f\x8b": "compressed",
}


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise LesionError(f"The file {path} does not exist.") from None
    except OSError as error:
        raise LesionError(f"The file {path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise LesionError(f"The file {path} is larger than {MAX_BYTES >> 20} MB. Use a sample of it.")
    return data


def decode(data: bytes, name: str, warnings: list[str]) -> str:
    """The file's text with `\\n` line ends. A guess at the encoding is added to `warnings`."""
    for magic, kind in _BINARY.items():
        if data.startswith(magic):
            raise LesionError(f"{name} is {kind}, not text. Save it as CSV (UTF-8).")
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    if encoding is None and data.count(0) > len(data) // 4:
        encoding = "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        if encoding is not None or not _is_windows_western(data):
            raise LesionError(f"Line {line} of {name} is not valid UTF-8. Save the file as UTF-8.") from None
        text = data.decode("cp1252")
        warnings.append(f"{name} is not UTF-8 (see line {line}), so it was read as Windows-1252.")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise LesionError(f"Line {line} of {name} holds a NUL byte. Save it as plain text (UTF-8).")
    # A mark can also stand mid-file, where two files were joined. Ctrl-Z ends old Windows files.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
    return text.lstrip("\ufeff").removesuffix("\x1a")


def _is_windows_western(data: bytes) -> bool:
    """Other legacy encodings cannot be told apart on short files, so they are refused, not guessed."""
    if not data.decode("utf-8", "ignore").isascii():  # Partly UTF-8: damaged or mixed.
        return False
    return from_bytes(data, cp_isolation=["cp1252"]).best() is not None
