"""Get a model from the hub, a folder or the user's own code."""

import os
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import nn

from lesion.engine.devices import input_device, returning
from lesion.engine.forward.batching import is_exhausted
from lesion.engine.forward.kernels import without_hub_kernels
from lesion.engine.loading import hub, placement
from lesion.engine.loading.checkpoint import Checkpoint
from lesion.engine.loading.scratch import Scratch
from lesion.engine.measure import attribution
from lesion.engine.model.anatomy import UnknownAnatomyError
from lesion.engine.model.discovery import find_anatomy
from lesion.engine.model.model import Model, structure_of
from lesion.engine.model.weights import check_weights
from lesion.engine.reference.selfcheck import self_check, users_hooks
from lesion.errors import LesionError, first_line, printable, quote
from lesion.units import OWN_KINDS, join


def load(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    trust_remote_code: bool = False,
    device_map: Literal["auto"] | None = None,
    max_memory: int | str | None = None,
    progress: bool = True,
) -> Model:
    """Load a causal language model and its tokenizer by hub name or from a folder.

    `revision` is a branch, tag or commit on the hub, and `NAME@REVISION` says the same. An adapter, such as a
    LoRA, is merged into its base model. Code in the checkpoint runs only with `trust_remote_code`.

    `device` is a torch device. `auto` takes the machine's GPU, such as CUDA or a Mac's MPS, and else the CPU.
    `dtype` is float32, bfloat16 or float16. `auto` takes float32 if the weights then fit in 60% of the free
    memory, and else bfloat16. A quantised checkpoint keeps its own. With `progress`, both are said on stderr.

    With `device_map="auto"`, the weights fill each GPU in turn, and the rest wait on the CPU or on disk until
    they are used. `max_memory`, in bytes or as `40GB`, is what weights and a batch may take on each device.
    """
    target, limit = placement.check_device(device), placement.read_size(max_memory)
    if device_map not in (None, "auto"):
        raise LesionError(f"There is no device map {quote(device_map)}. Use auto, or leave it out.")
    precision, devices = placement.check_dtype(dtype), placement.offered(target, spread=bool(device_map))
    source, trusted = hub.find(os.fspath(name), revision), trust_remote_code is True
    files = Checkpoint(source, trusted)
    precision = (
        precision or files.quantised_dtype or placement.precision_that_fits(files.n_parameters(), devices)
    )
    if progress:
        said = f"Loading {source.name} on {join(devices)} in {str(precision).removeprefix('torch.')}..."
        print(printable(said), file=sys.stderr, flush=True)
    if device_map:
        hf_model, tokenizer = _spread(files, precision, devices, limit)
    else:
        hf_model, tokenizer = files.read(precision, device_map=None if target.type == "cpu" else {"": target})
    if _drops_soft_cap(hf_model):
        hf_model.set_attn_implementation("eager")
    budget = placement.batch_budget(hf_model, limit)
    model = _inspect(hf_model, tokenizer, source.name)
    return replace(model, budget=budget, wrapped=False, revision=source.commit(), remote_code=trusted)


def _spread(
    files: Checkpoint, dtype: torch.dtype, devices: list[torch.device], limit: int | None
) -> tuple[Any, Any]:
    room, scratch = placement.room(devices, limit), Scratch()
    try:
        # Only weights that cannot be read from the checkpoint as they are get written to the folder.
        hf_model, tokenizer = files.read(
            dtype, max_memory=room, device_map="sequential", offload_folder=scratch.path
        )
    except Exception:
        scratch.remove()
        raise
    scratch.keep_for(hf_model)
    if input_device(hf_model).type != devices[0].type:  # With nothing on it, accelerate computes on the CPU.
        raise LesionError(f"No part of the model fits on {devices[0]}. Raise --max-memory, or use the CPU.")
    return hf_model, tokenizer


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


def refreshed(model: Model, *, weights: bool = True) -> Model:
    """The model, inspected anew if its modules or hooks were changed since it was checked.

    With `weights`, it also checks that they are still finite, which reads each once.
    """
    if not isinstance(model, Model):
        raise LesionError(f"The model must come from lesion.load or lesion.wrap, but it is {quote(model)}.")
    if structure_of(model.hf_model) == model.structure:
        if weights:
            check_weights(model.hf_model, model.name)
        return model
    return replace(_inspect(model.hf_model, model.tokenizer, model.name), budget=model.budget)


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
    if any(type(m).__name__ == "Linear8bitLt" and m.state.threshold for m in hf_model.modules()):
        raise LesionError(
            f"{quote(name, 200)} has 8-bit layers that pick their outliers from all tokens of a batch, so "
            "one prompt would change another's result. Use 4 bits, or quantise with llm_int8_threshold=0."
        )
    check_weights(hf_model, name)
    try:
        with without_hub_kernels(hf_model), returning(hf_model):
            anatomy = find_anatomy(hf_model, input_device(hf_model))
        model = Model(hf_model, tokenizer, name, anatomy, structure_of(hf_model))
        self_check(model)
    except Exception as error:  # An unknown architecture can fail in any way.
        if is_exhausted(error):
            raise
        _check_overflow(hf_model, name)
        known = isinstance(error, UnknownAnatomyError)
        cause = str(error) if known else f"a test pass failed ({first_line(error)})"
        advice = "It runs decoder-only transformers such as GPT-2, Pythia and Llama."
        if hooked := users_hooks(hf_model):
            advice = (
                f"The hook on {hooked[0]} may be the cause. Hooks see all prompts as one row of tokens, so "
                "replace one that depends on position with a lesion.Edit."
            )
        raise LesionError(
            f"lesion cannot run {quote(name, 200)} (architecture {hf_model.config.model_type}) exactly, "
            f"because {cause}. {advice}"
        ) from error
    return model


@torch.no_grad()
def _check_overflow(hf_model: Any, name: str) -> None:
    """NaN equals nothing, so it would pass for an architecture whose parts cannot be found."""
    finite = True
    with suppress(Exception):  # The caller reports a pass that fails.
        finite = hf_model(torch.arange(1, 6, device=input_device(hf_model))[None]).logits.isfinite().all()
    if not finite:
        half = hf_model.dtype == torch.float16
        raise LesionError(
            f"The weights of {quote(name, 200)} are finite, but its own forward pass gives logits that are "
            f"not. {'They overflow float16: use --dtype float32.' if half else 'Check the checkpoint.'}"
        ) from None


def _drops_soft_cap(hf_model: Any) -> bool:
    """Earlier releases of transformers run Gemma-2 this way by default."""
    config = hf_model.config.get_text_config()
    capped = config.model_type == "gemma2" and config.attn_logit_softcapping
    return bool(capped) and config._attn_implementation == "sdpa"


def survey(model: Model) -> dict[str, Any]:
    """A model's shape, and what the engine can do with it."""
    anatomy = model.anatomy
    obstacles = {
        kind.word: next(filter(None, map(anatomy.obstacle, model.points(kind))), None) for kind in OWN_KINDS
    }
    obstacles["attribution"] = attribution.obstacle(model)
    obstacles["chat"] = (
        None if getattr(model.tokenizer, "chat_template", None) else "its tokenizer has no chat template"
    )
    return model.describe() | {
        "n_parameters": model.hf_model.num_parameters(),
        "attention_layers": model.attention_layers,
        "width": anatomy.width,
        "n_kv_heads": anatomy.n_kv_heads,
        "head_width": anatomy.head_width,
        "n_neurons": max(layer.n_neurons for layer in anatomy.layers),
        "n_experts": max(layer.n_experts for layer in anatomy.layers),
        "vocabulary": anatomy.vocabulary,
        "max_tokens": model.max_tokens,
        "supported": [name for name, obstacle in obstacles.items() if obstacle is None],
        "unsupported": {name: obstacle for name, obstacle in obstacles.items() if obstacle},
    }
