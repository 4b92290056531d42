"""A dictionary's files as they were read, and checks on what they hold."""

import json
import pickle
import zipfile
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from lesion.data.files import decoding
from lesion.dictionaries.dictionary import Dictionary
from lesion.errors import LesionError, first_line, quote
from lesion.sites import parse_site

OURS = "lesion"
"""The config field for what the format itself cannot say."""
_FORMAT_ERRORS = (SafetensorError, zipfile.BadZipFile, zlib.error)


class Config:
    """A JSON file of settings. Its methods check a value, and name the file if it is wrong."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            values = json.loads(decoding.decode(decoding.read_bytes(path), str(path)))
        except (ValueError, RecursionError) as error:
            raise LesionError(f"{path} is truncated or is not JSON ({first_line(error)}).") from None
        self.values = self.section(values, "its content")

    def section(self, value: object, what: str) -> dict[str, Any]:
        if value is not None and not isinstance(value, dict):
            raise LesionError(f"In {self.path}, {what} is {quote(value)}. It should be a JSON object.")
        return value or {}

    def refuse(self, name: str, value: object, known: Iterable[str] = ()) -> LesionError:
        choices = f" It knows: {listed}." if (listed := ", ".join(known)) else ""
        return LesionError(
            f"{self.path} sets {quote(name)} to {quote(value)}, which lesion cannot reproduce.{choices}"
        )

    def choice(self, name: str, value: Any, known: Collection[str]) -> Any:
        if not isinstance(value, str) or value not in known:
            raise self.refuse(name, value, known)
        return value

    def flag(self, name: str, default: bool) -> bool:
        if not isinstance(value := self.values.get(name, default), bool):
            raise self.refuse(name, value, ["true", "false"])
        return value

    def k(self, value: object, features: int) -> int:
        if type(value) is not int or not 1 <= value <= features:
            raise LesionError(
                f"{self.path} gives k as {quote(value)}. It must be a whole number, 1 to {features}."
            )
        return value

    def positive(self, name: str, value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e30:
            raise LesionError(f"{self.path} gives {name} as {quote(value)}. It must be a positive number.")
        return value

    def refuse_others(self, known: Collection[str]) -> None:
        """An unknown field that is switched on might change the outputs."""
        for name, value in self.values.items():
            if name not in known and value not in (None, False, "none", [], {}):
                raise self.refuse(name, value)

    def check_sizes(self, sizes: Mapping[str, int]) -> None:
        for name, size in sizes.items():
            if self.values.get(name) not in (None, 0, size):
                raise LesionError(
                    f"{self.path} gives {name} as {quote(self.values[name])}, but the weights have {size}. "
                    "The two files do not belong together."
                )


class Weights:
    """Each tensor is taken once. One that is left over would be a part that was ignored."""

    def __init__(self, path: Path) -> None:
        self.path, self._tensors = path, _load(path)
        self.sizes: dict[str, int] = {}
        """Of the axes met so far, by their letters."""

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def take(self, name: str, axes: str) -> Tensor:
        """`axes` has a letter for each: f for features, i for the input's width and o for the output's."""
        if name not in self._tensors:
            raise LesionError(
                f"{self.path} has no tensor {name!r}. It has {quote(list(self._tensors), 200)}."
            )
        tensor = self._tensors.pop(name).detach().float()
        sizes = [self.sizes.setdefault(axis, size) for axis, size in zip(axes, tensor.shape, strict=False)]
        if tensor.ndim != len(axes) or sizes != list(tensor.shape) or not tensor.numel():
            raise LesionError(
                f"In {self.path}, {name} has shape {list(tensor.shape)}, which does not fit the other "
                "tensors."
            )
        if count := int((~tensor.isfinite()).sum()):
            raise LesionError(
                f"In {self.path}, {name} holds {count:,} NaN or infinite value{'s' * (count > 1)}. "
                "Its training may have diverged, or the file is damaged."
            )
        return tensor

    def finish(self, unused: Collection[str] = ()) -> None:
        if left := [name for name in self._tensors if name not in unused]:
            raise LesionError(
                f"{self.path} holds {quote(left[0])}, which lesion does not know and which may change the "
                "outputs."
            )


def _load(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise LesionError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        if path.suffix == ".safetensors":
            # Copies, since tensors mapped from a file change or vanish with it.
            return {name: tensor.clone() for name, tensor in load_file(path).items()}
        if path.suffix == ".npz":
            with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                return {name: torch.from_numpy(arrays[name]) for name in arrays.files}
        found = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise LesionError(
            f"{path} is damaged, or holds Python objects whose loading could run code. "
            "Save the dictionary's state_dict() alone."
        ) from None
    except (OSError, EOFError, ValueError, TypeError, LookupError, RuntimeError, *_FORMAT_ERRORS) as error:
        cause = first_line(error).split(". ")[0].rstrip(".")
        raise LesionError(f"{path} is truncated or damaged ({cause}). Download or copy it again.") from error
    if not isinstance(found, dict) or not all(isinstance(value, Tensor) for value in found.values()):
        raise LesionError(f"{path} holds more than named tensors. Save the dictionary's state_dict() alone.")
    return found


def write(folder: Path, name: str, tensors: Mapping[str, Tensor | None], config: Mapping[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    copies = {key: tensor.cpu().contiguous().clone() for key, tensor in tensors.items() if tensor is not None}
    try:
        save_file(copies, folder / name)
    except SafetensorError as error:  # A full disk, for one.
        raise OSError(first_line(error)) from error
    (folder / "cfg.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def ours(dictionary: Dictionary) -> dict[str, Any]:
    """The value of the field `OURS`. `with_ours` reads it back."""
    site = dictionary.site and str(dictionary.site)
    return {"site": site, "centred": dictionary.centred, "boosts": dictionary.boosts}


def with_ours(dictionary: Dictionary, values: Mapping[str, Any], config: Config) -> Dictionary:
    site, centred, boosts = (values.get(name) for name in ("site", "centred", "boosts"))
    if not isinstance(centred, bool | None) or not isinstance(boosts, str | None):
        raise config.refuse(OURS, values)
    dictionary = replace(
        dictionary, centred=dictionary.centred if centred is None else centred, boosts=boosts
    )
    settled = replace(dictionary, site=parse_site(site), rival=None, by_module=False) if site else dictionary
    return replace(settled, rescaled=False) if values else settled
