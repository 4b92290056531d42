"""Tiny random models of real architectures, and awkward examples for them."""

import copy
import weakref
from functools import cache

import numpy as np
import torch
from accelerate.hooks import attach_align_device_hook_on_blocks
from transformers import AutoConfig, AutoModelForCausalLM

import lesion
from lesion.data.tokens.examples import Example
from lesion.papers.planted import word_tokenizer

VOCABULARY = 50
DEVICE, SPLIT = "cpu", False
"""`pytest --device` and `--split` set them."""
_ON_CPU = weakref.WeakKeyDictionary()
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48}
FAMILIES = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"intermediate_size": 48},
    "gpt_neo": {"num_layers": 4, "attention_types": [[["global", "local"], 2]], "window_size": 4},
    "llama": _GROUPED | {"head_dim": 16},
    "mistral": _GROUPED | {"sliding_window": 4},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | {"head_dim": 16},
    "qwen3_moe": _GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gemma2": _GROUPED
    | {"head_dim": 16, "sliding_window": 4, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GROUPED
    | {"head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "olmo2": _GROUPED,
    "olmo3": _GROUPED | {"sliding_window": 4},
    "phi3": _GROUPED,
    "opt": {"ffn_dim": 48},
    "bloom": {},
    "mpt": {"attn_config": {"clip_qkv": 2.0}},
}
_SHARING = _GROUPED | {
    **{"head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    **{"num_kv_shared_layers": 2, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
}
UNEVEN = {
    "gemma4_text": _SHARING
    | {"global_head_dim": 24, "attention_k_eq_v": True, "num_global_key_value_heads": 4}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    "gemma3n_text": _SHARING | {"laurel_rank": 8, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
}
"""These have no edges and no direct attribution, so only the tests of edits take them."""
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_LATENT = {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 8,
}
_INDEXED = _LATENT | _EXPERTS | {"num_key_value_heads": 4, "intermediate_size": 48, "n_routed_experts": 4}
_INDEXED |= {
    "index_topk": 16,
    "index_head_dim": 8,
    "index_n_heads": 2,
    "indexer_types": ["full", "shared"] * 2,
}
ODD = {
    "xglm": {"ffn_dim": 48},
    "gpt_neox_japanese": {},
    "roberta": {
        "is_decoder": True,
        "intermediate_size": 48,
        "max_position_embeddings": 34,
        "pad_token_id": 7,
    },
    "recurrent_gemma": _GROUPED | {"lru_width": 32, "attention_window_size": 4},
    "falcon_h1": _GROUPED
    | {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 4}
    | {"mlp_multipliers": [0.8, 0.5], "attention_out_multiplier": 0.7, "ssm_out_multiplier": 0.6},
    "nemotron_h": _GROUPED
    | {"layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"], "head_dim": 8}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 1, "ssm_state_size": 4, "chunk_size": 4},
    "glm_moe_dsa": _INDEXED,
    "hy_v4": _INDEXED,
    "minimax_m3_vl_text": _GROUPED
    | {"layer_types": ["full_attention", "indexed_attention"] * 2, "mlp_layer_types": ["dense"] * 4}
    | {"head_dim": 8, "rotary_dim": 4, "dense_intermediate_size": 48, "index_n_heads": 2}
    | {"index_head_dim": 8, "index_block_size": 4, "index_topk_blocks": 4},
    "qwen4_text": _GROUPED
    | {"layer_types": ["linear_attention", "indexed_attention"] * 2, "head_dim": 16, "hc_lowrank": 8}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    | {"linear_num_value_heads": 4, "indexer_budget": 16, "indexer_head_dim": 16, "indexer_n_heads": 2},
}
"""Each is built in some way of its own. `test_odd_families` takes them."""


@torch.no_grad()
def network(family, **changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4}
    special = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = AutoConfig.for_model(
        family, **(sizes | special | (FAMILIES | UNEVEN | ODD).get(family, {}) | changes)
    )
    attention = {"attn_implementation": "eager"} if family == "gemma2" else {}
    model = AutoModelForCausalLM.from_config(config, **attention).eval()
    # Gains that start at one and biases that start at zero would hide mistakes.
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * (
            0.2 if parameter.ndim == 1 else parameter.shape[-1] ** -0.5
        )
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    return model


def number(family):
    """Lets the families take turns at cases that need not run on each of them."""
    return [*FAMILIES, *UNEVEN].index(family)


def wrap(network, tokenizer=None):
    """On the device under test. The network itself stays on the CPU, to be compared with."""
    placed = network if DEVICE == "cpu" else copy.deepcopy(network).to(DEVICE)
    model = lesion.wrap(split(placed) if SPLIT else placed, tokenizer or word_tokenizer())
    _ON_CPU[model] = network
    return model


def split(network):
    """As accelerate would, with the second half on another device. Beside a lone GPU, the CPU computes it."""
    second = f"{DEVICE}:1" if torch.get_device_module(DEVICE).device_count() > 1 else "cpu"
    blocks = next(name for name, own in network.named_modules() if isinstance(own, torch.nn.ModuleList))
    tied = network.get_output_embeddings().weight is network.get_input_embeddings().weight
    places, late = {"": f"{DEVICE}:0"}, False
    for name, module in network.named_modules():
        parent, _, own = name.rpartition(".")
        late |= parent == blocks and 2 * int(own) >= len(network.get_submodule(blocks))
        if name and blocks.startswith(parent) and not blocks.startswith(name):
            stays = isinstance(module, torch.nn.Embedding) or (
                tied and module is network.get_output_embeddings()
            )
            stays |= "per_layer" in name  # Gemma's own pass needs these beside its embeddings.
            places[name] = second if late and not stays else places[""]
    attach_align_device_hook_on_blocks(network, places, {x: False for x in places if x})
    return network


@cache
def model(family):
    return wrap(network(family))


def host_network(model):
    """A copy of its network on the CPU."""
    return copy.deepcopy(_ON_CPU.get(model, model.hf_model))


@cache
def on_cpu(model):
    """The same model, for plain passes and ordinary hooks."""
    return model if DEVICE == "cpu" else lesion.wrap(host_network(model), model.tokenizer)


def examples(n, seed=0, answers=2):
    """Unequal lengths, shared prefixes, repeats, answers of several tokens, any donor, and a span `part`."""
    rng = np.random.default_rng(seed)

    def tokens(low, high):
        return tuple(rng.integers(VOCABULARY, size=rng.integers(low, high + 1)).tolist())

    stem, made = tokens(10, 10), []
    for row in range(n):
        context = stem[: rng.integers(1, 11)] + tokens(0, 2)
        donor = stem[:2] + tokens(len(context), len(context)) if row % 2 else tokens(1, 9)
        sets = [tuple(tokens(1, 3) for _ in range(rng.integers(1, 3))) for _ in range(answers)]
        start = int(rng.integers(len(context)))
        spans = (("part", tuple(range(start, min(start + 2, len(context))))),)
        made.append(
            Example(row, context, *sets, donor=donor[: len(context)] if row % 2 else donor, spans=spans)
        )
    return made
