"""A direction that the user brings: a tensor, its file, a dictionary's feature, or an earlier result."""

import hashlib
import io
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from lesion.data.files import decoding
from lesion.dictionaries.files import Opened
from lesion.errors import LesionError, quote
from lesion.results.result import Result, load_result
from lesion.stats.bootstrap import Floats
from lesion.units import Kind, Place, Target, parse_place, parse_target

_LOADERS: dict[str, Callable[[bytes], object]] = {
    ".safetensors": safetensors.torch.load,
    ".npy": lambda data: np.load(io.BytesIO(data), allow_pickle=False),
} | dict.fromkeys((".pt", ".pth"), lambda data: torch.load(io.BytesIO(data), "cpu", weights_only=True))


@dataclass(frozen=True)
class GivenDirection:
    values: Floats
    """[width], or a matrix whose rows or columns are directions."""
    site: Target
    at: list[Place] | None = None
    """Where it was found, if it comes from a result."""
    earlier: dict[str, Any] | None = None
    """That result's provenance."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.values.tobytes()).hexdigest()

    def rows(self, width: int) -> Floats:
        """[rank, width]."""
        values = self.values.reshape(1, -1) if self.values.size == width else self.values
        values = values.T if values.ndim == 2 and values.shape[1] != width else values
        if values.ndim != 2 or values.shape[1] != width:
            raise LesionError(
                f"The direction has shape {list(self.values.shape)}, but {self.site} is {width:,} wide. "
                "Check --site, and the model that it was made for."
            )
        if np.linalg.matrix_rank(values, rtol=1e-6) < len(values):
            raise LesionError("The direction is zero, or one of its rows is a mixture of the others.")
        return values


def as_result(source: object) -> Result | None:
    """If it is the result of a search for a direction, or its folder."""
    if isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir():
        source = load_result(source)
    if isinstance(source, Result) and source.kind != "direction":
        raise LesionError(f"A result of kind {quote(source.kind)} holds no direction.")
    return source if isinstance(source, Result) else None


def read_direction(source: object, opened: Opened | None, site: Target | Kind | None) -> GivenDirection:
    feature = re.fullmatch("[Ff]([0-9]{1,7})", source.strip()) if isinstance(source, str) else None
    if bool(feature) != bool(opened):
        raise LesionError("A feature, as in --direction F123, and --dictionary go together.")
    if feature and opened:
        if int(feature[1]) >= len(decoder := opened.dictionary.decoder):
            raise LesionError(
                f"{source} is out of range: the dictionary has features 0 to {len(decoder) - 1}."
            )
        return GivenDirection(_numbers(decoder[int(feature[1])], "the feature"), Target(*opened.site.point))
    result = as_result(source)
    named = parse_target(result.summary["site"]) if result and site is None else site
    if named is None or isinstance(named, Kind):
        raise LesionError("Say where the direction lies, as in --site 8.resid_post.")
    if result:
        rows = result.arrays["vectors"][-1:] if result.summary["rank"] == 1 else result.arrays["basis"]
        return GivenDirection(
            rows.astype(float), named, [parse_place(result.summary["at"])], result.provenance
        )
    name = Path(source).name if isinstance(source, str | os.PathLike) else "the direction"
    content = _load(Path(source).expanduser()) if isinstance(source, str | os.PathLike) else source
    if isinstance(content, Mapping):
        content = _of_layer(content, named.layer, name)
    return GivenDirection(_numbers(content, name), named)


def _load(path: Path) -> object:
    if (load := _LOADERS.get(path.suffix.lower())) is None:
        raise LesionError(f"{path} is no result's folder, and no file that ends in {', '.join(_LOADERS)}.")
    data = decoding.read_bytes(path)
    try:
        return load(data)
    except Exception:  # A damaged file can raise anything.
        raise LesionError(
            f"{path.name} is damaged, or holds Python objects, which could run code. Save only the tensor."
        ) from None


def _of_layer(tensors: Mapping[object, object], layer: int, name: str) -> object:
    """Steering libraries keep a vector for each layer, under its number."""
    numbered = {key: re.findall("[0-9]+", str(key)) for key in tensors}
    keys = [key for key, numbers in numbered.items() if numbers == [str(layer)]]
    if len(keys := keys or [key for key in tensors if len(tensors) == 1 and not numbered[key]]) != 1:
        raise LesionError(
            f"{name} holds {quote([*map(str, tensors)], 200)}, and none is clearly for layer {layer}. "
            "Check --site, or save that one alone."
        )
    return tensors[keys[0]]


def _numbers(content: Any, name: str) -> Floats:
    try:
        values: Floats = torch.as_tensor(content).detach().squeeze().to("cpu", torch.float64).numpy()
    except (TypeError, ValueError, RuntimeError):
        raise LesionError(f"{name} is not a tensor of numbers, but {quote(content)}.") from None
    if not np.isfinite(values).all():
        raise LesionError(f"{name} holds values that are not finite.")
    return values
