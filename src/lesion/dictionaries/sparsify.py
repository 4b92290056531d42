"""The format of EleutherAI's sparsify."""

from dataclasses import replace
from pathlib import Path

from lesion.dictionaries import stored
from lesion.dictionaries.dictionary import Dictionary
from lesion.dictionaries.stored import OURS, Config, Weights
from lesion.errors import LesionError
from lesion.sites import find_site
from lesion.units import Kind

WEIGHTS = "sae.safetensors"
_KEPT = ("expansion_factor", "multi_topk")
_FIELDS = (
    "activation",
    "k",
    "d_in",
    "num_latents",
    "normalize_decoder",
    "skip_connection",
    "transcode",
    "signed",
)


def read(path: Path) -> Dictionary:
    config, weights = Config(path.with_name("cfg.json")), Weights(path)
    config.refuse_others((*_FIELDS, *_KEPT, OURS))
    activation = config.choice("activation", config.values.get("activation", "topk"), ("topk", "groupmax"))
    encoder, bias = weights.take("encoder.weight", "fi"), weights.take("b_dec", "i")
    if config.flag("signed", False):
        activation = "abstopk"
    transcoder, site = config.flag("transcode", False), find_site(path.absolute().parent.name)
    dictionary = Dictionary(
        encoder,
        weights.take("encoder.bias", "f"),
        weights.take("W_dec", "fi"),
        bias,
        activation,
        config.k(config.values.get("k"), len(encoder)),
        offset=None if transcoder else bias,
        skip=weights.take("W_skip", "ii") if config.flag("skip_connection", False) else None,
        transcoder=transcoder,
        site=site,
        by_module=True,
        format="sparsify",
        config={name: config.values[name] for name in _KEPT if name in config.values},
    )
    config.check_sizes({"d_in": len(bias), "num_latents": len(encoder)})
    weights.finish()
    if activation == "groupmax" and len(encoder) % dictionary.k:
        raise LesionError(
            f"In {config.path}, {len(encoder)} features do not make {dictionary.k} equal groups."
        )
    if "transcode" not in config.values:
        dictionary = _from_an_early_release(dictionary)
    return stored.with_ours(dictionary, config.section(config.values.get(OURS), OURS), config)


def _from_an_early_release(dictionary: Dictionary) -> Dictionary:
    """Those did not save `transcode` here, and they took the bias from a transcoder's input too."""
    site = dictionary.site
    if site is None or site.point.kind is not Kind.MLP_OUT:
        return replace(dictionary, may_transcode=site is None)
    if dictionary.skip is not None:  # An SAE could copy its input through it.
        return replace(dictionary, transcoder=True)
    return replace(dictionary, rival=site.as_transcoder())


def write(dictionary: Dictionary, folder: Path) -> None:
    saved = dictionary.with_offset(None if dictionary.transcoder else dictionary.bias)
    config = (saved.config if saved.format == "sparsify" else {}) | {
        "activation": saved.activation,
        "k": saved.k,
        "d_in": len(saved.bias),
        "num_latents": len(saved),
        "normalize_decoder": False,
        "skip_connection": saved.skip is not None,
        "transcode": saved.transcoder,
        OURS: stored.ours(saved),
    }
    tensors = {"encoder.weight": saved.encoder, "encoder.bias": saved.encoder_bias, "W_dec": saved.decoder}
    stored.write(folder, WEIGHTS, tensors | {"b_dec": saved.bias, "W_skip": saved.skip}, config)
