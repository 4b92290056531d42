"""Read a model and its tokenizer: a text model, one with a vision tower, or an adapter on either."""

import copy
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any

import torch
from safetensors import safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    modeling_utils,
)

from lesion.engine import temporary
from lesion.engine.loading import hub
from lesion.engine.loading.hub import Source
from lesion.errors import LesionError, quote

CUT = "cut_heads"
"""The entry of a config that describes heads which were cut out."""


class Checkpoint:
    """What can be known before the weights are read."""

    def __init__(self, source: Source, trusted: bool) -> None:
        self._source, self._trusted = source, trusted
        with source.explained():
            adapted = source.has(hub.ADAPTER) and not source.has(hub.CONFIG)
            self._adapter: Any = _adapter_config(source) if adapted else None
        self._base = source
        if self._adapter:
            self._base = hub.find(self._adapter.base_model_name_or_path or "", self._adapter.revision)
        self._options: dict[str, Any] = {"revision": self._base.revision, "trust_remote_code": trusted}
        with self._base.explained():
            self._config = AutoConfig.from_pretrained(self._base.place, **self._options)
        if hasattr(self._config, CUT):
            raise LesionError(
                f"The layers of {source.shown} differ in their heads. Study the model/ folder beside it, "
                "which gives the same logits and keeps the heads' numbers."
            )
        kind = type(self._config)
        sees = kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and kind not in MODEL_FOR_CAUSAL_LM_MAPPING
        self._class: Any = AutoModelForImageTextToText if sees else AutoModelForCausalLM

    @property
    def quantised_dtype(self) -> torch.dtype | None:
        """What a quantised checkpoint computes in. Its kernels may know no other."""
        quantised = getattr(self._config, "quantization_config", None)
        return (self._config.dtype or torch.bfloat16) if quantised else None

    def n_parameters(self) -> int:
        with self._base.explained(), torch.device("meta"):
            blank = self._class.from_config(copy.deepcopy(self._config), trust_remote_code=self._trusted)
        return int(blank.num_parameters())

    def read(self, dtype: torch.dtype, **placing: Any) -> tuple[Any, Any]:
        """The model and its tokenizer. `placing` goes to `from_pretrained`."""
        source, base = self._source, self._base
        if self._adapter and ("offload_folder" in placing or self.quantised_dtype):
            raise LesionError(
                f"{source.shown} is an adapter that cannot be merged into offloaded or quantised weights. "
                "Give a whole model, or load both with peft and call lesion.wrap."
            )
        with base.explained(), _unmapped() if dtype != (self._config.dtype or dtype) else nullcontext():
            network, report = self._class.from_pretrained(
                base.place,
                config=self._config,
                dtype=dtype,
                output_loading_info=True,
                use_kernels=False,  # On a GPU, transformers would download code, some of it with no gradient.
                **self._options,
                **placing,
            )
        if missing := sorted(report["missing_keys"]):
            raise LesionError(
                f"The checkpoint {base.shown} lacks {len(missing)} of the weights of a causal language "
                f"model, such as {missing[0]}. They would be random, so no result would mean anything."
            )
        with source.explained():
            own = not self._adapter or source.has("tokenizer_config.json")
            network = self._merged(network) if self._adapter else network
        return network, _tokenizer(source if own else base, self._trusted)

    def _merged(self, network: Any) -> Any:
        """With the adapter merged in, it runs and prunes like any other."""
        import peft

        source, adapted = self._source, peft.PeftModel(network, self._adapter)
        report = adapted.load_adapter(source.place, "default", torch_device="cpu", revision=source.revision)
        # peft only warns, and the result would be the base model's.
        if unmatched := [*report.missing_keys, *report.unexpected_keys]:
            raise LesionError(
                f"The adapter {source.shown} does not fit {self._base.shown}, at {quote(unmatched[0], 200)}."
            )
        return adapted.merge_and_unload().eval()


def _unmapped() -> AbstractContextManager[None]:
    """Read weights one by one. A mapped file would stay in memory beside the converted weights."""

    def opened(*args: Any, **kwargs: Any) -> Any:
        return safe_open(*args, **kwargs | {"backend": "pread"})

    return temporary.attribute(modeling_utils, "safe_open", opened)


def _adapter_config(source: Source) -> Any:
    if not find_spec("peft"):
        raise LesionError(f"{source.shown} is an adapter, which needs peft. Run `pip install peft`.")
    import peft

    config = peft.PeftConfig.from_pretrained(source.place, revision=source.revision)
    if config.is_prompt_learning:
        raise LesionError(
            f"{source.shown} is an adapter that adds tokens to every prompt. Give a whole model."
        )
    config.inference_mode = True
    return config


def _tokenizer(source: Source, trusted: bool) -> Any:
    with source.explained():
        tokenizer = AutoTokenizer.from_pretrained(
            source.place, trust_remote_code=trusted, revision=source.revision
        )
    # transformers makes up an empty tokenizer for a folder that has none.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise LesionError(f"{source.shown} has no tokenizer. Add it with tokenizer.save_pretrained.")
    return tokenizer
