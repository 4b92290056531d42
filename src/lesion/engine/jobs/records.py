"""Finished work as bytes, for the journal and for other processes. Nothing is pickled."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from safetensors import numpy as safetensors

Arrays = tuple[NDArray[Any], ...]


@dataclass(frozen=True)
class Piece:
    """What one step of a loop gave on one batch."""

    indices: list[int]
    """The batch's examples."""
    step: int
    values: Arrays

    def encode(self) -> bytes:
        arrays = {str(number): np.asarray(array, order="C") for number, array in enumerate(self.values)}
        return safetensors.save(arrays | {"place": np.array([self.step, *self.indices])})

    @classmethod
    def decode(cls, data: bytes) -> "Piece":
        arrays = safetensors.load(data)
        step, *indices = arrays.pop("place").tolist()
        return cls(indices, step, tuple(arrays[str(number)] for number in range(len(arrays))))


def write(file: BinaryIO, record: bytes) -> None:
    file.write(json.dumps([len(record), crc32(record)]).encode() + b"\n")
    file.write(record)


def read(file: BinaryIO) -> Iterator[bytes]:
    """The records before the first that is cut short or damaged. The file's position is left there."""
    start, end = file.tell(), file.seek(0, 2)
    file.seek(start)
    while True:
        try:
            size, check = json.loads(file.readline(64))
            record = file.read(size) if 0 < size <= end - file.tell() else b""
        except (ValueError, TypeError):
            break
        if not record or crc32(record) != check:
            break
        yield record
        start = file.tell()
    file.seek(start)
