"""Name a piece of work by all that goes into it."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping, Set
from enum import Enum
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch


class OpaqueError(Exception):
    """The value holds something, such as a function, whose content cannot be told."""


def digest(value: object, *, outline: bool = False) -> str:
    """SHA-256 of plain data, dataclasses, arrays and tensors. It is the same in every process.

    An `outline` has only the shapes of arrays and the types of the rest of what is not exact, so that
    machines that round differently agree on it.
    """
    # Many values are shared, such as the tables of means. Holding each keeps its id from being reused.
    known: dict[int, tuple[object, bytes]] = {}

    def of(own: object) -> bytes:
        if own is None or isinstance(own, str | int | bytes | Enum | range | np.integer | np.bool_):
            return repr(own).encode()
        if isinstance(own, float | np.floating):
            return b"float" if outline else repr(float(own)).encode()
        if id(own) not in known:
            hashed = hashlib.sha256(type(own).__name__.encode())
            for part in parts(own):
                hashed.update(b"%d:" % len(part))
                hashed.update(part)
            known[id(own)] = own, hashed.digest()
        return known[id(own)][1]

    def parts(own: object) -> Iterable[bytes | memoryview]:
        if isinstance(own, torch.Tensor | np.ndarray):
            return [f"{own.dtype}{tuple(own.shape)}".encode(), b"" if outline else _content(own)]
        if isinstance(own, tuple | list):
            return [repr(own).encode()] if all(type(x) is int for x in own) else map(of, own)
        if isinstance(own, Set):
            return sorted(map(of, own))
        if isinstance(own, Mapping):
            return sorted(map(of, own.items()))
        if dataclasses.is_dataclass(own):
            return (of(getattr(own, field.name)) for field in dataclasses.fields(own))
        if outline:
            return []
        raise OpaqueError(type(own).__name__)

    return of([value]).hex()


def _content(values: "torch.Tensor | np.ndarray") -> memoryview:
    if isinstance(values, torch.Tensor):
        return raw(values)
    if values.dtype.hasobject:
        raise OpaqueError("an array of objects")
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def raw(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


@cache
def software() -> str:
    """Lesion's own code, which can change while its version does not, and the libraries that compute."""
    code = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    versions = [version(name) for name in ("torch", "transformers", "numpy", "scipy")]
    return digest([hashlib.sha256(b"".join(code)).hexdigest(), versions])
