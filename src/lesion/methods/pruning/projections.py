"""Read the attention's output projections, and save a model with other ones."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lesion.engine.forward.edits import Linear
from lesion.engine.model.model import Model
from lesion.engine.model.weights import fetch
from lesion.errors import LesionError, first_line
from lesion.stats.bootstrap import Floats


def obstacle(model: Model) -> str | None:
    """Why a changed copy of the model cannot be saved as an ordinary checkpoint, if it cannot."""
    hf_model = model.hf_model
    if not isinstance(hf_model, PreTrainedModel) or getattr(hf_model, "peft_config", None):
        return "it has an adapter. Merge that into the weights first"
    if any(parameter.is_meta for parameter in hf_model.parameters()) and not getattr(
        hf_model, "hf_device_map", None
    ):
        return "its weights were offloaded by hand. Load it whole, or with a device map"
    if any(type(module) not in (nn.Linear, Conv1D) for module in _projections(model)):
        return "its output projections are not plain linear layers. Load it without quantisation"
    widths = {layer.heads.width for layer in model.anatomy.layers if layer.heads}
    return model.anatomy.uneven if len(widths) > 1 else None


def has_biases(model: Model) -> bool:
    return all(getattr(module, "bias", None) is not None for module in _projections(model))


def _projections(model: Model) -> list[nn.Module]:
    return [model.anatomy.layers[layer].projection for layer in model.attention_layers]


def weight(model: Model, layer: int) -> Floats:
    """[heads × head width, width] the matrix that the heads' outputs multiply."""
    return _weight(model.anatomy.layers[layer].projection).cpu().double().numpy()


def linear(model: Model, matrix: Floats, offset: Floats) -> Linear:
    return Linear(*(torch.tensor(x, dtype=torch.float32, device=model.device) for x in (matrix, offset)))


def folded(model: Model, maps: Mapping[int, Linear]) -> dict[str, Tensor]:
    """The model's state dict, with each layer's map of its heads folded into the projection."""
    names = {module: name for name, module in model.hf_model.named_modules()}
    state: dict[str, Tensor] = model.hf_model.state_dict()
    for layer, head_map in maps.items():
        module = model.anatomy.layers[layer].projection
        name, old = names[module], _weight(module)
        matrix, offset = (x.to(old.device) @ old.float() for x in (head_map.matrix, head_map.offset))
        state[f"{name}.weight"] = (matrix if isinstance(module, Conv1D) else matrix.T).to(old).contiguous()
        if f"{name}.bias" in state:
            state[f"{name}.bias"] = (fetch(module, "bias").to(old.device) + offset).to(old)
    return state


def save(model: Model, config: Any, state: dict[str, Tensor], folder: Path) -> None:
    """Save a checkpoint of the model's class, with its tokenizer."""
    try:
        # Some original formats fuse projections, and are split again by the config's head counts.
        whole = config is model.hf_model.config
        model.hf_model.save_pretrained(folder, state_dict=state, save_original_format=whole)
        config.save_pretrained(folder)
        model.tokenizer.save_pretrained(folder)
    except (ValueError, RuntimeError, SafetensorError) as error:
        raise LesionError(f"transformers could not save the pruned model: {first_line(error)}") from error


def _weight(module: nn.Module) -> Tensor:
    matrix = fetch(module, "weight")
    return matrix if isinstance(module, Conv1D) else matrix.T
