"""Hash everything that a piece of work depends on, to file its results under."""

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

    def of(content: object) -> bytes:
        if content is None or isinstance(content, str | int | bytes | Enum | range | np.integer | np.bool_):
            return repr(content).encode()
        if isinstance(content, float | np.floating):
            return b"float" if outline else repr(float(content)).encode()
        if id(content) not in known:
            hashed = hashlib.sha256(type(content).__name__.encode())
            for part in parts(content):
                hashed.update(b"%d:" % len(part))
                hashed.update(part)
            known[id(content)] = content, hashed.digest()
        return known[id(content)][1]

    def parts(content: object) -> Iterable[bytes | memoryview]:
        # A user's function may be a dataclass, whose fields say nothing of its code.
        if callable(content) and not type(content).__module__.startswith("lesion.") and not outline:
            raise OpaqueError(type(content).__name__)
        if isinstance(content, torch.Tensor | np.ndarray):
            return [
                f"{content.dtype}{tuple(content.shape)}".encode(),
                b"" if outline else _array_bytes(content),
            ]
        if isinstance(content, tuple | list):
            return [repr(content).encode()] if all(type(n) is int for n in content) else map(of, content)
        if isinstance(content, Set):
            return sorted(map(of, content))
        if isinstance(content, Mapping):
            return sorted(map(of, content.items()))
        if dataclasses.is_dataclass(content):
            return (of(getattr(content, field.name)) for field in dataclasses.fields(content))
        if outline:
            return []
        raise OpaqueError(type(content).__name__)

    return of([value]).hex()


def _array_bytes(values: "torch.Tensor | np.ndarray") -> memoryview:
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
    code = [path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py"))]
    versions = [version(name) for name in ("torch", "transformers", "numpy", "scipy")]
    return digest([hashlib.sha256(b"".join(code)).hexdigest(), versions])
