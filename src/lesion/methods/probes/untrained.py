"""The same architecture with its initial weights, as a control."""

import copy
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import disk_offload, init_empty_weights  # type: ignore[import-untyped]
from accelerate.utils import offload_weight, save_offload_index  # type: ignore[import-untyped]
from torch import nn
from transformers import PreTrainedModel

from lesion.engine.loading.loading import wrap
from lesion.engine.loading.scratch import Scratch
from lesion.engine.model.model import Model
from lesion.errors import LesionError, first_line

# A larger copy waits on disk, so that the control does not double the memory that a probe needs.
_MOST_BYTES = 2**30


def untrained(model: Model, seed: int) -> Model:
    """A second model of the same shape. The caller's random state is left as it was."""
    hf_model = model.hf_model.get_base_model() if hasattr(model.hf_model, "peft_config") else model.hf_model
    weights = list(hf_model.parameters())
    small = sum(weight.nbytes for weight in weights) <= _MOST_BYTES and not any(
        weight.is_meta for weight in weights
    )

    def make() -> Any:
        return type(hf_model)._from_config(copy.deepcopy(hf_model.config), dtype=model.dtype).eval()

    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            blank = make().to(model.device) if small else _on_disk(make, model.device)
    except Exception as error:  # Memory, disk, or a class that needs more than its config.
        raise LesionError(f"An untrained copy could not be made: {first_line(error)}") from error
    return replace(wrap(blank, model.tokenizer), budget=model.budget)


def _on_disk(make: Callable[[], Any], device: torch.device) -> Any:
    """Initialise one block at a time, and offload it."""
    with init_empty_weights(include_buffers=False):
        blank = make()
    (scratch := Scratch()).keep_for(blank)
    folder, index = str(scratch.path), dict[str, Any]()

    @torch.no_grad()
    def visit(prefix: str, module: nn.Module, owner: Any, whole: bool) -> None:
        owner = module if isinstance(module, PreTrainedModel) else owner
        if not whole and not list(module.parameters(recurse=False)):
            for name, child in module.named_children():
                visit(f"{prefix}{name}.", child, owner, isinstance(module, nn.ModuleList))
            return
        _fill(module, "cpu")
        module.apply(owner._init_weights)
        for name, values in module.named_parameters():
            if values.sum().isnan():
                raise ValueError(f"its class does not say how {prefix}{name} starts")
            offload_weight(values.detach(), prefix + name, folder, index)
        _fill(module, "meta")

    try:
        visit("", blank, blank, False)
        save_offload_index(index, folder)
        return disk_offload(blank, Path(folder), execution_device=device)
    except BaseException:
        scratch.remove()
        raise


def _fill(module: nn.Module, device: str) -> None:
    """With NaN, which shows what is then left uninitialised."""
    for part in module.modules():
        for name, old in list(part.named_parameters(recurse=False)):
            setattr(part, name, nn.Parameter(torch.full_like(old, torch.nan, device=device)))
