"""Build every causal model type of the installed transformers tiny and random, and say what lesion does.

.venv/bin/python benchmarks/families.py [TYPE ...]

A model that lesion accepts is then held against its own forward pass, on prompts that are longer than its
windows and chunks, with each kind of edit. It exits with 1 if one is accepted and wrong.
Building `gemma3n` needs timm.
"""

import sys
import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import lesion
from lesion.data.tokens.examples import Example
from lesion.engine.forward.edits import INTACT, Affine, Intervention, Resample, Zero, ablate
from lesion.engine.forward.runner import running
from lesion.engine.measure import generation, sweep
from lesion.engine.reference import plain
from lesion.errors import first_line
from lesion.papers.planted import word_tokenizer
from lesion.units import Kind, Target

VOCABULARY, MOST_PARAMETERS = 64, 30_000_000
# Each is set only where a configuration has it.
SIZES = {
    32: """hidden_size d_model n_embd embed_dim emb_dim dim embedding_size word_embed_proj_dim
        input_embedding_size output_embedding_size lru_width""",
    48: """intermediate_size ffn_dim ffn_hidden_size d_ff dff n_inner decoder_ffn_dim
        encoder_ffn_dim dim_ff intermediate_size_mlp dense_intermediate_size""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        kv_lora_rank q_lora_rank expert_ffn_hidden_size hc_lowrank index_head_dim indexer_head_dim""",
    8: """head_dim global_head_dim v_head_dim d_head dim_head kv_channels
        hidden_size_per_layer_input laurel_rank linear_key_head_dim linear_value_head_dim
        mamba_d_state mamba_chunk_size linear_head_dim""",
    6: """sliding_window window_size attention_chunk_size attention_window_size""",
    24: """floor_scale index_topk indexer_budget""",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers
        num_attention_heads n_head n_heads num_heads decoder_attention_heads
        encoder_attention_heads attention_heads num_key_value_heads num_experts
        num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim qk_nope_head_dim
        rotary_dim linear_num_key_heads linear_num_value_heads linear_num_heads zero_expert_num""",
    2: """num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts num_kv_shared_layers""",
    1: """n_group num_expert_group topk_group first_k_dense_replace""",
    0: """pad_token_id bos_token_id eos_token_id""",
    VOCABULARY: """vocab_size vocab_size_per_layer_input""",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
# As in the released model, the layers with a window have half the heads.
_LATENT = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 16}
_LATENT |= {"head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 8}
OWN = {
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "dots1": {"n_shared_experts": 1},
    "zaya": {"num_experts_per_tok": 1},
    "longcat_flash": {"head_dim": 4},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 12},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"] * 2, "index_block_size": 2},
    "glm_moe_dsa": {"indexer_types": ["full", "shared"] * 2},
    "hy_v4": {"indexer_types": ["full", "shared"] * 2},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 1, 1]}}},
    "dots3_note_text": {f"swa_{name}": size for name, size in _LATENT.items()},
    "dots3_note_vision_encoder": {"per_layer_config": {}, "adapter_in_dim": 32, "adapter_out_dim": 32},
    "dots3_note_audio_encoder": {"adapter_input_size": 32, "adapter_out_dim": 32},
    "gemma3n_vision": {"architecture": "test_efficientnet"},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_compress_ratio": 4}
    | {"ple_layer_ids": [1], "ngram_vocab_size_base": 100, "split_ngram_parts": 1},
    "reformer": {"axial_pos_embds_dim": (16, 16)},
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1},
    "xmod": {"default_language": "en_XX"},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}


def tiny(kind: type[PreTrainedConfig]) -> Any:
    default = kind()
    values = {name: SMALL[name] for name in vars(default) if name in SMALL}
    if "qk_rope_head_dim" in values:  # These derive it.
        values.pop("head_dim", None)
    if len(layers := list(dict.fromkeys(vars(default).get("layer_types") or ()))) > 1:
        values["layer_types"] = (layers * 4)[:4]
    for name in kind.sub_configs:
        if isinstance(part := getattr(default, name, None), PreTrainedConfig):
            values[name] = tiny(type(part))
    values |= OWN.get(kind.model_type, {})
    return kind(**values | ({"is_decoder": True} if hasattr(default, "is_decoder") else {}))


@torch.no_grad()
def build(family: str) -> Any:
    config = tiny(CONFIG_MAPPING[family])
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    network = AutoModelForCausalLM.from_config(config, **options).eval()
    # Gains that start at one and biases that start at zero would hide mistakes.
    for weight in network.parameters():
        weight += torch.randn_like(weight) * (0.2 if weight.ndim < 2 else weight.shape[-1] ** -0.5)
    if not network(input_ids=torch.arange(1, 9)[None], use_cache=False).logits.isfinite().all():
        raise ValueError("its logits are not finite")
    return network


def error_of(model: lesion.Model) -> float:
    """The largest gap from plain passes in an answer's log-probability. 1 if generated text differs."""
    rng = np.random.default_rng(0)
    tokens = [tuple(rng.integers(VOCABULARY, size=size).tolist()) for size in (20, 9, 14, 20, 9, 14)]
    tokens[2] = tokens[0][:8] + tokens[2][8:]
    examples = [Example(row, tokens[row], ((5, 6),), donor=tokens[row + 3]) for row in range(3)]
    edit_sets = [INTACT]
    for turn, kind in enumerate(Kind):
        points = [point for point in model.points(kind) if not model.anatomy.obstacle(point)]
        for point, at in zip(points[turn % 2 :], (None, (-3, -1)), strict=False):
            replacement = (Zero(), Resample(), Affine(0.5))[len(edit_sets) % (2 if kind is Kind.ROUTE else 3)]
            keys = (0, 4) if kind is Kind.ROUTE else None
            edit_sets.append(ablate([Target(*point, at=at, keys=keys)], replacement))
    interventions = [Intervention(edits) for edits in edit_sets]
    with running(model) as runner:
        found = sweep.measure(runner, examples, interventions)
        made = generation.generate(runner, examples, INTACT, generation.Decoding(3))
    for example, new in zip(examples, made, strict=True):
        if tuple(plain.logits(model, example, after=new[:-1])[-3:].argmax(1).tolist()) != new:
            return 1.0
    return float(np.abs(found.metric - plain.measure(model, examples, interventions).metric).max())


def outcome(family: str) -> tuple[str, str]:
    try:
        network = build(family)
    except Exception as error:
        return "Not built", first_line(error)
    try:
        model = lesion.wrap(network, word_tokenizer())
    except lesion.LesionError as error:
        return "Refused", str(error).partition("because ")[2].partition(". It runs")[0] or str(error)
    try:
        return ("Exact", "") if (gap := error_of(model)) < 1e-3 else ("WRONG", f"by {gap:.2g}")
    except Exception as error:
        return "WRONG", first_line(error)


def main() -> None:
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    found = defaultdict(list)
    for family in sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        status, cause = outcome(family)
        print(family, status, cause, file=sys.stderr, flush=True)
        found[status, "" if status == "Not built" else cause.partition(" (")[0]].append(family)
    print(f"transformers {transformers.__version__}\n\n| Outcome | Count | Model types |\n|---|---|---|")
    for (status, cause), families in sorted(found.items()):
        print(f"| {status}{': ' * bool(cause)}{cause} | {len(families)} | {', '.join(families)} |")
    sys.exit(any(status == "WRONG" for status, _ in found))


if __name__ == "__main__":
    main()
