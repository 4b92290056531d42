"""Get a model from the hub, a folder or the user's own code."""

import os
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lesion.engine import hub
from lesion.engine.anatomy import UnknownAnatomyError, find_anatomy
from lesion.engine.model import Model, input_device, structure_of
from lesion.engine.selfcheck import self_check
from lesion.errors import LesionError, first_line, quote

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load(
    name: str | os.PathLike[str],
    *,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = "float32",
    trust_remote_code: bool = False,
) -> Model:
    """Load a causal language model and its tokenizer by hub name or from a folder.

    `dtype` is float32, bfloat16 or float16, whatever the checkpoint stores. Code in the checkpoint runs
    only with `trust_remote_code`.
    """
    name, target = os.fspath(name), check_device(device)
    precision = _DTYPES.get(str(dtype).removeprefix("torch."))
    if precision is None:
        raise LesionError(f"The dtype {quote(dtype)} is not supported. Use one of: {', '.join(_DTYPES)}.")
    source, trusted = hub.check_source(name), trust_remote_code is True
    options: dict[str, Any] = {"trust_remote_code": trusted, "local_files_only": hub.is_down(source)}
    try:
        config = AutoConfig.from_pretrained(source, **options)
        tokenizer = AutoTokenizer.from_pretrained(source, **options)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source, config=config, dtype=precision, output_loading_info=True, **options
        )
    except Exception as error:  # The hub, tokenizers and safetensors each have their own kinds.
        raise LesionError(hub.explain(name, error)) from error
    hf_model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise LesionError(
            f"The checkpoint {quote(name, 200)} lacks {len(missing)} of the weights of a causal language "
            f"model, such as {missing[0]}. They would be random, so no result would mean anything."
        )
    # transformers makes up an empty tokenizer for a folder that has none.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise LesionError(f"{quote(name, 200)} has no tokenizer. Add it with tokenizer.save_pretrained.")
    if _drops_soft_cap(hf_model):
        hf_model.set_attn_implementation("eager")
    return replace(
        _inspect(hf_model.to(target), tokenizer, name),
        wrapped=False,
        revision=hub.revision(source),
        remote_code=trusted,
    )


def wrap(hf_model: Any, tokenizer: Any) -> Model:
    """Use a causal language model that is already loaded. Between calls it is left as it was."""
    if not isinstance(hf_model, nn.Module) or not hasattr(hf_model, "get_output_embeddings"):
        raise LesionError(f"wrap takes a Hugging Face model, not a {type(hf_model).__name__}.")
    model: Any = hf_model
    if model.get_output_embeddings() is None:
        raise LesionError(f"{type(model).__name__} gives no logits. Load it with AutoModelForCausalLM.")
    if not hasattr(tokenizer, "convert_ids_to_tokens"):
        raise LesionError(f"wrap takes the model's tokenizer, not a {type(tokenizer).__name__}.")
    return _inspect(model, tokenizer, model.config.name_or_path or type(model).__name__)


def refreshed(model: Model) -> Model:
    """The model, inspected anew if its modules or hooks were changed since it was checked."""
    if not isinstance(model, Model):
        raise LesionError(f"The model must come from lesion.load or lesion.wrap, but it is {quote(model)}.")
    if structure_of(model.hf_model) == model.structure:
        return model
    return _inspect(model.hf_model, model.tokenizer, model.name)


def _inspect(hf_model: Any, tokenizer: Any, name: str) -> Model:
    if any(parameter.is_inference() for parameter in hf_model.parameters()):
        raise LesionError(
            "The model was made under torch.inference_mode, which bars gradients. Load it outside."
        )
    if _drops_soft_cap(hf_model):
        raise LesionError(
            f"{quote(name, 200)} caps its attention scores, but its SDPA attention ignores the cap. "
            'Call set_attn_implementation("eager") on it first.'
        )
    try:
        model = Model(
            hf_model, tokenizer, name, find_anatomy(hf_model, input_device(hf_model)), structure_of(hf_model)
        )
        self_check(model)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # An unknown architecture can fail in any way.
        cause = (
            str(error)
            if isinstance(error, UnknownAnatomyError)
            else f"a trial pass failed ({first_line(error)})"
        )
        raise LesionError(
            f"lesion cannot run {quote(name, 200)} (architecture {hf_model.config.model_type}) exactly, "
            f"because {cause}. It runs decoder-only transformers such as GPT-2, Pythia and Llama."
        ) from error
    return model


def _drops_soft_cap(hf_model: Any) -> bool:
    """Earlier releases of transformers run Gemma-2 this way by default."""
    config = hf_model.config.get_text_config()
    capped = config.model_type == "gemma2" and config.attn_logit_softcapping
    return bool(capped) and config._attn_implementation == "sdpa"


def check_device(device: str | torch.device) -> torch.device:
    try:
        target = torch.device(device)
        torch.zeros(1, device=target).item()
    except Exception as error:  # Each backend fails in its own way.
        raise LesionError(
            f"The device {quote(str(device))} cannot be used: {first_line(error).rstrip('.')}. Try cpu."
        ) from error
    return target
