"""The format of dictionary_learning, which is read and not written."""

import re
from dataclasses import replace
from pathlib import Path

from lesion.dictionaries.dictionary import Dictionary
from lesion.dictionaries.stored import Config, Weights
from lesion.errors import LesionError
from lesion.sites import find_site

_BATCHED = ("BatchTopKSAE", "MatryoshkaBatchTopKSAE")
_CLASSES = (
    "AutoEncoder",
    "AutoEncoderNew",
    "AutoEncoderTopK",
    "GatedAutoEncoder",
    "JumpReluAutoEncoder",
    *_BATCHED,
)


def read(path: Path) -> Dictionary:
    config, weights = Config(path.with_name("config.json")), Weights(path)
    trainer = config.section(config.values.get("trainer"), "trainer")
    kind = config.choice("dict_class", trainer.get("dict_class"), _CLASSES)
    sae = _matrices(weights) if kind in ("JumpReluAutoEncoder", _BATCHED[1]) else _layers(weights, kind)
    if kind not in ("JumpReluAutoEncoder", "AutoEncoderNew"):
        sae = replace(sae, offset=sae.bias)
    if kind == "AutoEncoder":  # Its library gives the directions unit length on loading.
        sae = sae.with_unit_directions()
    elif kind == "AutoEncoderTopK":
        k = int(weights.take("k", "")) if "k" in weights else trainer.get("k")
        sae = replace(sae, activation="topk", k=config.k(k, len(sae)))
    elif kind == "GatedAutoEncoder":
        gate_bias, log_gain = weights.take("gate_bias", "f"), weights.take("r_mag", "f")
        sae = replace(sae, activation="gated", gate_bias=gate_bias, log_gain=log_gain)
    elif kind == "JumpReluAutoEncoder":
        sae = replace(sae, activation="jumprelu", threshold=weights.take("threshold", "f"))
    elif kind in _BATCHED:
        if (threshold := weights.take("threshold", "")) < 0:
            raise LesionError(
                f"{path} is a BatchTopK SAE whose threshold was never learned, so a token's codes would "
                "depend on the rest of its batch. Train it past threshold_start_step."
            )
        sae = replace(sae, activation="jumprelu", threshold=threshold.repeat(len(sae)))
    weights.finish(("k", "group_sizes", *["threshold"] * (kind == "AutoEncoderTopK")))
    # The library leaves this name to the user. SAEBench's are like resid_post_layer_12.
    found = re.fullmatch(r"(\w+)_layer_([0-9]+)", str(trainer.get("submodule_name")))
    return replace(
        sae, site=find_site(f"{found[2]}.{found[1]}") if found else None, format="dictionary_learning"
    )


def _matrices(weights: Weights) -> Dictionary:
    encoder = weights.take("W_enc", "if").T.contiguous()
    return Dictionary(
        encoder, weights.take("b_enc", "f"), weights.take("W_dec", "fi"), weights.take("b_dec", "i")
    )


def _layers(weights: Weights, kind: str) -> Dictionary:
    biases = {"AutoEncoder": "bias", "AutoEncoderNew": "decoder.bias", "GatedAutoEncoder": "decoder_bias"}
    return Dictionary(
        weights.take("encoder.weight", "fi"),
        weights.take("mag_bias" if kind == "GatedAutoEncoder" else "encoder.bias", "f"),
        weights.take("decoder.weight", "if").T.contiguous(),
        weights.take(biases.get(kind, "b_dec"), "i"),
    )
