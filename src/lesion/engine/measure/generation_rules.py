"""The model's own generation settings, as transformers applies them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import StopStringCriteria

from lesion.data.tokens.examples import Tokens
from lesion.engine.model.model import Model
from lesion.errors import LesionError, first_line, quote

# These need other passes than one a token, change the prompt, or cannot be repeated. Each has its off value.
_REFUSED = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "token_healing": False,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
    "max_time": None,
}
# The caller decides these, or they change only how fast the same tokens come.
_UNSET = (
    *("max_length", "max_new_tokens", "do_sample", "temperature", "num_return_sequences"),
    *("use_cache", "cache_implementation", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp"),
)
_NO_RULE = {
    *_UNSET,
    *("bos_token_id", "eos_token_id", "pad_token_id", "output_attentions", "output_hidden_states"),
    *("transformers_version", "_from_model_config"),
}


@dataclass(frozen=True)
class Rules:
    """For one prompt. Both methods take the prompt's tokens and the new ones together."""

    processors: Any = None
    ending: Any = None

    def scores(self, tokens: Tokens, logits: Tensor) -> Tensor:
        """[vocabulary] logits → the scores to choose by, with −∞ at tokens that are ruled out."""
        if not self.processors:
            return logits
        scores: Tensor = self.processors(torch.tensor([tokens]), logits.clone()[None])
        return scores[0]

    def ends(self, tokens: Tokens) -> bool:
        return self.ending is not None and bool(self.ending(torch.tensor([tokens]), None))


def own_rules(
    model: Model, max_new_tokens: int, temperature: float, top_p: float | None = None
) -> Callable[[Tokens], Rules] | None:
    """None if the settings only name stop tokens."""
    config = getattr(model.hf_model, "generation_config", None)
    if config is None or (set(config.to_diff_dict()) <= _NO_RULE and top_p is None):
        return None
    for name, off in _REFUSED.items():
        if (value := getattr(config, name, None)) not in (None, off):
            raise LesionError(
                f"The generation settings of {quote(model.name, 200)} have {name}={quote(value)}, which "
                f"lesion cannot follow. To do without, set model.hf_model.generation_config.{name} = None."
            )
    options = dict.fromkeys(name for name in _UNSET if hasattr(config, name)) | {
        "max_new_tokens": max_new_tokens,
        "do_sample": temperature > 0,
        "num_return_sequences": 1,
        "use_cache": False,
        "stop_strings": None,  # `generate` drops the tokenizer that these need, if it is given a loop.
    }
    if temperature:  # A top_k of 50 is transformers' own default, and no setting of the model's.
        options |= {"temperature": temperature, "top_k": config.top_k or 0}
        options |= {} if top_p is None else {"top_p": top_p}
    strings = stop_strings(model)
    return partial(
        _rules, model, options, StopStringCriteria(model.tokenizer, [*strings]) if strings else None
    )


def stop_strings(model: Model) -> tuple[str, ...]:
    listed = getattr(getattr(model.hf_model, "generation_config", None), "stop_strings", None) or ()
    return (listed,) if isinstance(listed, str) else tuple(listed)


def _rules(model: Model, options: dict[str, Any], ending: Any, prompt: Tokens) -> Rules:
    """`generate` prepares the processors, and calls `custom_generate` with them in place of its own loop."""
    tokens = torch.tensor([prompt])
    try:
        processors = model.hf_model.generate(
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            custom_generate=lambda *_, logits_processor, **__: logits_processor,
            **options,
        )
    except (ValueError, TypeError) as error:
        raise LesionError(
            f"The generation settings of {quote(model.name, 200)} cannot be used: {first_line(error)}"
        ) from error
    return Rules(processors, ending)
