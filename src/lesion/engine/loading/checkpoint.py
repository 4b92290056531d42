"""Read a model and its tokenizer: a text model, one with a vision tower, or an adapter on either."""

from importlib.util import find_spec
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from lesion.engine.loading import hub
from lesion.engine.loading.hub import Source
from lesion.errors import LesionError, quote

CUT = "cut_heads"
"""The entry of a config that describes heads which were cut out."""


def read(source: Source, dtype: torch.dtype, trusted: bool, **placing: Any) -> tuple[Any, Any]:
    """`placing` goes to `from_pretrained`."""
    with source.explained():
        if source.has(hub.ADAPTER) and not source.has(hub.CONFIG):
            return _adapted(source, dtype, trusted, placing)
    return _network(source, dtype, trusted, placing), _tokenizer(source, trusted)


def _network(source: Source, dtype: torch.dtype, trusted: bool, placing: dict[str, Any]) -> Any:
    options: dict[str, Any] = {"revision": source.revision, "trust_remote_code": trusted}
    with source.explained():
        config = AutoConfig.from_pretrained(source.place, **options)
        if hasattr(config, CUT):
            raise LesionError(
                f"The layers of {source.shown} differ in their heads. Study the model/ folder beside it, "
                "which gives the same logits and keeps the heads' numbers."
            )
        kind = type(config)
        sees = kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and kind not in MODEL_FOR_CAUSAL_LM_MAPPING
        loaded: Any = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(
            source.place, config=config, dtype=dtype, output_loading_info=True, **options, **placing
        )
    network, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise LesionError(
            f"The checkpoint {source.shown} lacks {len(missing)} of the weights of a causal language "
            f"model, such as {missing[0]}. They would be random, so no result would mean anything."
        )
    return network


def _tokenizer(source: Source, trusted: bool) -> Any:
    with source.explained():
        tokenizer = AutoTokenizer.from_pretrained(
            source.place, trust_remote_code=trusted, revision=source.revision
        )
    # transformers makes up an empty tokenizer for a folder that has none.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise LesionError(f"{source.shown} has no tokenizer. Add it with tokenizer.save_pretrained.")
    return tokenizer


def _adapted(source: Source, dtype: torch.dtype, trusted: bool, placing: dict[str, Any]) -> tuple[Any, Any]:
    """The base model with the adapter merged in, so that it runs and prunes like any other."""
    if not find_spec("peft"):
        raise LesionError(f"{source.shown} is an adapter, which needs peft. Run `pip install peft`.")
    import peft

    config = peft.PeftConfig.from_pretrained(source.place, revision=source.revision)
    if placing or config.is_prompt_learning:
        cause = "cannot be merged into offloaded weights" if placing else "adds tokens to every prompt"
        raise LesionError(f"{source.shown} is an adapter that {cause}. Give a whole model.")
    base = hub.find(config.base_model_name_or_path or "", config.revision)
    config.inference_mode = True
    adapted: Any = peft.PeftModel(_network(base, dtype, trusted, placing), config)
    report = adapted.load_adapter(source.place, "default", torch_device="cpu", revision=source.revision)
    # peft only warns, and the result would be the base model's.
    if unmatched := [*report.missing_keys, *report.unexpected_keys]:
        raise LesionError(
            f"The adapter {source.shown} does not fit {base.shown}, at {quote(unmatched[0], 200)}."
        )
    tokenizer = _tokenizer(source if source.has("tokenizer_config.json") else base, trusted)
    return adapted.merge_and_unload().eval(), tokenizer
