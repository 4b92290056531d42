"""Get a model from the hub, a folder or the user's own code."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lesion.engine.anatomy import UnknownAnatomyError, find_anatomy
from lesion.engine.model import Model, input_device
from lesion.engine.selfcheck import self_check
from lesion.errors import LesionError, first_line, quote

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load(
    name: str | os.PathLike[str], *, device: str | torch.device = "cpu", dtype: str | torch.dtype = "float32"
) -> Model:
    """Load a causal language model and its tokenizer by hub name or from a folder.

    `dtype` is float32, bfloat16 or float16, whatever the checkpoint stores. Code in the checkpoint is
    never run.
    """
    name, target = os.fspath(name), _check_device(device)
    precision = _DTYPES.get(str(dtype).removeprefix("torch."))
    if precision is None:
        raise LesionError(f"The dtype {quote(dtype)} is not supported. Use one of: {', '.join(_DTYPES)}.")
    source = _check_source(name)
    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source, config=config, dtype=precision, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # The hub, tokenizers and safetensors each have their own kinds.
        raise LesionError(_explain(name, error)) from error
    hf_model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise LesionError(
            f"The checkpoint {quote(name, 200)} lacks {len(missing)} of the weights of a causal language "
            f"model, such as {missing[0]}. They would be random, so no result would mean anything."
        )
    # transformers makes up an empty tokenizer for a folder that has none.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise LesionError(f"{quote(name, 200)} has no tokenizer. Add it with tokenizer.save_pretrained.")
    return _inspect(hf_model.to(target), tokenizer, name, _revision(source))


def wrap(hf_model: Any, tokenizer: Any) -> Model:
    """Use a causal language model that is already loaded. Between calls it is left as it was."""
    if not isinstance(hf_model, nn.Module) or not hasattr(hf_model, "get_output_embeddings"):
        raise LesionError(f"wrap takes a Hugging Face model, not a {type(hf_model).__name__}.")
    model: Any = hf_model
    if model.get_output_embeddings() is None:
        raise LesionError(f"{type(model).__name__} gives no logits. Load it with AutoModelForCausalLM.")
    if not hasattr(tokenizer, "encode"):
        raise LesionError(f"wrap takes the model's tokenizer, not a {type(tokenizer).__name__}.")
    return _inspect(model, tokenizer, model.config.name_or_path or type(model).__name__)


def _inspect(hf_model: Any, tokenizer: Any, name: str, revision: str | None = None) -> Model:
    try:
        model = Model(hf_model, tokenizer, name, find_anatomy(hf_model, input_device(hf_model)), revision)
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


def _revision(source: str) -> str | None:
    """The cache keeps each commit's files in a folder named after it."""
    cached = None if Path(source).is_dir() else try_to_load_from_cache(source, "config.json")
    return Path(cached).parent.name if isinstance(cached, str) else None


def _check_device(device: str | torch.device) -> torch.device:
    try:
        target = torch.device(device)
        torch.zeros(1, device=target).item()
    except Exception as error:  # Each backend fails in its own way.
        raise LesionError(
            f"The device {quote(str(device))} cannot be used: {first_line(error).rstrip('.')}. Try cpu."
        ) from error
    return target


def _check_source(name: str) -> str:
    path = Path(name).expanduser()
    if not name.strip():
        raise LesionError("The model's name is empty. Give a hub name or a folder.")
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
        if not (path / "config.json").is_file():
            raise LesionError(f"The folder {quote(name, 200)} holds no model: it has no config.json.")
        return str(path)
    if os.path.exists(path):  # noqa: PTH110
        raise LesionError(
            f"{quote(name, 200)} is a file. Give the folder that holds the model's config.json."
        )
    if path.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise LesionError(f"The model folder {quote(name, 200)} does not exist.")
    return name


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _explain(name: str, error: Exception) -> str:
    shown = quote(name, 200)
    kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in _causes(error)}
    if "GatedRepoError" in kinds:
        return f"The model {shown} is gated. Accept its terms on the hub, then run `hf auth login`."
    if kinds & {"RepositoryNotFoundError", "HFValidationError"} or statuses & {401, 403, 404}:
        return (
            f"The model {shown} was not found: it is no folder here, and the hub does not offer it. "
            "Check the spelling, or run `hf auth login` if it is private."
        )
    if kinds & {"LocalEntryNotFoundError", "OfflineModeIsEnabled", "TransportError", "ConnectionError"}:
        return (
            f"The model {shown} is not in the local cache, and the hub cannot be reached. "
            "Check the network and HF_HUB_OFFLINE, or give a folder that holds the model."
        )
    if "trust_remote_code" in str(error):
        return f"The model {shown} needs its own code to run. Load it yourself and use lesion.wrap."
    return f"The model {shown} could not be loaded: {first_line(error)}"
