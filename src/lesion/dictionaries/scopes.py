"""The suites that come with no library: Gemma Scope 1 and 2, Llama Scope and Qwen Scope.

Some keep a setting only in the names of their repository and folders, which a download keeps too.
"""

import math
import re
from dataclasses import replace
from pathlib import Path

from lesion.dictionaries.dictionary import Dictionary
from lesion.dictionaries.stored import Config, Weights
from lesion.errors import LesionError
from lesion.sites import Site, find_site

LLAMA_WEIGHTS, LLAMA_CONFIG = "checkpoints/final.safetensors", "hyperparams.json"
# By the end of a repository's name.
_GEMMA_1 = {"res": "resid_post", "mlp": "mlp_out", "att": "heads", "transcoders": "mlp_normalized"}
# By a folder's name: what follows the layer in `hf_hook_point_in`, and the site.
_GEMMA_2 = {
    "resid_post": ("output", "resid_post"),
    "attn_out": ("self_attn.o_proj.input", "heads"),
    "mlp_out": ("post_feedforward_layernorm.output", "mlp_out"),
    "transcoder": ("pre_feedforward_layernorm.output", "mlp_in"),
}


def read_gemma_1(path: Path) -> Dictionary:
    weights = Weights(path)
    sae = _jumprelu(weights)
    if "scaling_factor" in weights:
        sae = replace(sae, decoder=sae.decoder * weights.take("scaling_factor", "f")[:, None])
    weights.finish()
    named = _in_path(
        rf"gemma-scope-\w+-\w+-({'|'.join(_GEMMA_1)})/(?:.*/)?(?:layer_([0-9]+)|embedding)/", path
    )
    if named and not named[2]:  # It was trained on embeddings before Gemma scales them up.
        return _at(sae.scaled(len(sae.bias) ** -0.5), find_site("0.resid_pre"))
    return _at(sae, named and find_site(f"{named[2]}.{_GEMMA_1[named[1]]}"))


def read_gemma_2(path: Path) -> Dictionary:
    weights = Weights(path)
    sae = _jumprelu(weights)
    if "affine_skip_connection" in weights:
        sae = replace(sae, skip=weights.take("affine_skip_connection", "ii").T.contiguous())
    weights.finish()
    if not path.with_name("config.json").exists():  # A few were published without one.
        named = _in_path(rf"/({'|'.join(_GEMMA_2)})(?:_all)?/layer_([0-9]+)_[^/]*/[^/]*$", path)
        return _at(sae, named and find_site(f"{named[2]}.{_GEMMA_2[named[1]][1]}"))
    config, sites = Config(path.with_name("config.json")), dict(_GEMMA_2.values())
    config.choice("architecture", config.values.get("architecture"), ["jump_relu"])
    hook = config.values.get("hf_hook_point_in")
    named = re.fullmatch(r"[a-z_.]*layers\.([0-9]+)\.(.+)", str(hook))
    if not named or named[2] not in sites:
        raise config.refuse("hf_hook_point_in", hook)
    return _at(sae, find_site(f"{named[1]}.{sites[named[2]]}"))


def read_llama(path: Path) -> Dictionary:
    config, weights = Config(path.absolute().parents[1] / LLAMA_CONFIG), Weights(path)
    hook = config.values.get("hook_point_in")
    if (
        (site := find_site(str(hook))) is None
        or site.input
        or config.values.get("hook_point_out", hook) != hook
    ):
        raise config.refuse("hook_point_in", hook)
    sae = Dictionary(
        weights.take("encoder.weight", "fi"),
        weights.take("encoder.bias", "f"),
        weights.take("decoder.weight", "if").T.contiguous(),
        weights.take("decoder.bias", "i"),
        "jumprelu",
        site=site,
        format="llama_scope",
    )
    weights.finish()
    name = "dataset_average_activation_norm"
    norm = config.positive(name, config.section(config.values.get(name), name).get("in"))
    factor = math.sqrt(len(sae.bias)) / norm
    # Its one threshold is on unscaled activations, and on each code times the length of its direction.
    threshold = factor * config.positive("jump_relu_threshold", config.values.get("jump_relu_threshold"))
    return replace(sae, threshold=threshold / sae.decoder.norm(dim=1).clamp(min=1e-12)).scaled(factor)


def read_qwen(path: Path) -> Dictionary:
    weights = Weights(path)
    encoder, decoder = weights.take("W_enc", "fi"), weights.take("W_dec", "if").T.contiguous()
    sae = Dictionary(encoder, weights.take("b_enc", "f"), decoder, weights.take("b_dec", "i"), "topk")
    weights.finish()
    if not (named := _in_path(r".*-L0_([0-9]{1,9})\b", path)) or not 1 <= int(named[1]) <= len(sae):
        raise LesionError(
            f"{path} does not say how many features fire. Qwen Scope has that in its repository's name, so "
            "keep the file in a folder of that name, such as SAE-Res-Qwen3-1.7B-Base-W32K-L0_50."
        )
    site = find_site(f"{path.name.removeprefix('layer').removesuffix('.sae.pt')}.resid_post")
    return replace(sae, k=int(named[1]), site=site, format="qwen_scope")


def _jumprelu(weights: Weights) -> Dictionary:
    w = "w" if "w_enc" in weights else "W"
    return Dictionary(
        weights.take(f"{w}_enc", "if").T.contiguous(),
        weights.take("b_enc", "f"),
        weights.take(f"{w}_dec", "fi"),
        weights.take("b_dec", "i"),
        "jumprelu",
        threshold=weights.take("threshold", "f"),
        format="gemma_scope",
    )


def _at(sae: Dictionary, site: Site | None) -> Dictionary:
    return replace(sae, site=site, transcoder=bool(site and site.input), may_transcode=site is None)


def _in_path(pattern: str, path: Path) -> re.Match[str] | None:
    """Links are not followed: in the hub's cache they lead to files that are named by their hashes."""
    return re.search(pattern, path.absolute().as_posix())
