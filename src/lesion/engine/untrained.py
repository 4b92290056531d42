"""The same architecture with its initial weights, as a control."""

import copy

import torch

from lesion.engine.loading import wrap
from lesion.engine.model import Model
from lesion.errors import LesionError, first_line


def untrained(model: Model, seed: int) -> Model:
    """A second model, as large as the first. The caller's random state is left as it was."""
    hf_model = model.hf_model.get_base_model() if hasattr(model.hf_model, "peft_config") else model.hf_model
    if len({parameter.device for parameter in hf_model.parameters()}) > 1:
        raise LesionError("The model does not fit on one device, so a second one would not.")
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            blank = type(hf_model)._from_config(copy.deepcopy(hf_model.config), dtype=model.dtype)
            blank = blank.eval().to(model.device)
    except Exception as error:  # Memory, or a class that needs more than its config.
        raise LesionError(f"An untrained copy could not be made: {first_line(error)}") from error
    return wrap(blank, model.tokenizer)
