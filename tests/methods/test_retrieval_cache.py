"""The cache that evicts, against plain passes in which each head has a mask of its own."""

import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import DynamicCache

import lesion
from lesion.data.tokens.examples import Example
from lesion.engine.reference import plain
from lesion.methods.retrieval import cache as simulation
from tests import needles, tiny
from tests.engine.test_hybrids import hybrid

WINDOW = 3
# The oldest supported transformers has no other name for it.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


@pytest.fixture(scope="module")
def found():
    return needles.find(holdout=0, trials=8)


def ranking(found, model):
    """A result for this model, whose top half has both whole layers and parts of layers."""
    scores = 5 + np.random.default_rng(3).normal(size=len(model.heads))
    table = pd.DataFrame({"unit": map(str, model.heads), "attention": scores, "token_matching": 0.0})
    return replace(found, tables={"scores": table.sort_values("attention")})


def evicting(result, model):
    """[attention layers, heads]."""
    size = model.n_heads // model.anatomy.n_kv_heads
    scores = result.tables["scores"].sort_index()["attention"]
    sums = scores.groupby(scores.index // size).transform("sum")
    return torch.tensor((sums < sums.median()).to_numpy()).view(-1, model.n_heads)


def masked_logits(model, result, ids, n_prompt):
    """One pass with no cache. After the prompt, evicting heads see the first four and a window."""
    queries, keys = torch.arange(len(ids))[:, None], torch.arange(len(ids))
    hidden = (queries >= n_prompt) & (keys >= 4) & (keys < queries - WINDOW)
    network = copy.deepcopy(model.hf_model)
    network.set_attn_implementation("eager")
    layers = lesion.wrap(network, model.tokenizer).anatomy.layers
    for layer, heads in zip(model.attention_layers, evicting(result, model), strict=True):

        def hide(_, args, kwargs, heads=heads):
            more = torch.where(heads[:, None, None] & hidden, -1e9, 0)
            return args, kwargs | {"attention_mask": kwargs["attention_mask"] + more}

        layers[layer].attention.register_forward_pre_hook(hide, with_kwargs=True)
    return network(ids[None], use_cache=False).logits[0, n_prompt - 1 :]


def generate(model, ids, **options):
    options |= {
        "max_new_tokens": 6,
        "min_new_tokens": 6,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    return model.hf_model.generate(ids, attention_mask=(ids > 0).long(), **options)


def prompts():
    ids = torch.randint(1, tiny.VOCABULARY, (3, 14), generator=torch.Generator().manual_seed(0))
    ids[1, :2] = ids[2, :9] = 0
    return ids


OTHERS = {
    "hybrid": hybrid,
    "sinks": lambda: tiny.wrap(
        tiny.network(
            "gpt_oss",
            head_dim=8,
            num_key_value_heads=2,
            intermediate_size=16,
            num_local_experts=4,
            sliding_window=9,
        )
    ),
    "wide window": lambda: tiny.wrap(tiny.network("mistral", sliding_window=12)),
}


REFUSED = {
    "bloom": "cannot take over",
    "mpt": "cannot take over",
    "falcon_h1": "cannot take over",
    "recurrent_gemma": "cannot take over",
    "gemma4_text": "differ in the width",
    "gemma3n_text": "share their",
}


@pytest.mark.parametrize("family", REFUSED)
def test_a_model_whose_cache_cannot_be_split_is_refused(found, family):
    model = tiny.model(family)
    with (
        pytest.raises(lesion.LesionError, match=REFUSED[family]),
        lesion.retrieval_cache(model, ranking(found, model)),
    ):
        pass


@pytest.mark.parametrize("family", [name for name in (*tiny.FAMILIES, *OTHERS) if name not in REFUSED])
@torch.no_grad()
def test_a_padded_batch_generates_the_logits_of_masked_passes(found, family):
    model = OTHERS[family]() if family in OTHERS else tiny.model(family)
    result, ids = ranking(found, model), prompts()
    with lesion.retrieval_cache(model, result, share=0.5, window=WINDOW) as cache:
        made = generate(model, ids, past_key_values=cache)
    for row, logits, n_prompt in zip(made.sequences, torch.stack(made.logits, 1), (14, 12, 5), strict=True):
        expected = masked_logits(model, result, row[14 - n_prompt : -1], n_prompt)
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=1e-4)
    if family != "mistral":  # Its own window is as short.
        assert not torch.allclose(made.logits[1], generate(model, ids).logits[1], atol=1e-3)


@torch.no_grad()
def test_cut_once_before_the_question_it_is_what_the_cache_flag_simulates(found):
    model = tiny.model("llama")
    result, ids = ranking(found, model), torch.arange(1, 26)
    with lesion.retrieval_cache(model, result, share=0.5, window=simulation.RECENT) as cache:
        model.hf_model(ids[None, :20], past_key_values=cache)
        cache.window = 1000
        logits = model.hf_model(ids[None, 20:], past_key_values=copy.deepcopy(cache)).logits
    example = Example(0, tuple(ids.tolist()), spans=(("haystack", tuple(range(20))),))
    example = simulation._with_evicted(simulation.with_question(example), [0], 8)
    groups = evicting(result, model)[:, ::2].flatten().nonzero()[:, 0].tolist()
    expected = plain.logits(model, example, simulation._evicting(model, groups, "evicted_0"))
    torch.testing.assert_close(logits[0], expected[20:].float(), atol=2e-4, rtol=1e-4)
    assert cache.get_seq_length() == 20


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@torch.no_grad()
def test_the_evicted_tokens_take_no_memory(found, family):
    model, ids = tiny.model(family), torch.ones(1, 200, dtype=torch.long)
    result = ranking(found, model)
    with lesion.retrieval_cache(model, result, share=0.5, window=WINDOW) as cache:
        model.hf_model(ids, past_key_values=cache)
    by_layer = evicting(result, model)[:, ::2]
    tokens = torch.where(by_layer, 4 + WINDOW, 200)
    if family == "gemma3_text":
        tokens[::2] = 3
    # A key and a value are 16 floats each. The rest is the tokens' positions.
    assert 1 < cache.nbytes / (tokens.sum() * 2 * 16 * 4) < 1.07


@torch.no_grad()
def test_with_every_group_whole_a_beam_search_is_unchanged(found):
    model, ids = tiny.model("gpt2"), prompts()
    expected = generate(model, ids, num_beams=3)
    with lesion.retrieval_cache(model, ranking(found, model), share=1, window=0) as cache:
        assert generate(model, ids, num_beams=3, past_key_values=cache).sequences.equal(expected.sequences)


@torch.no_grad()
def test_the_planted_head_alone_keeps_the_needle(found, tmp_path):
    model = lesion.wrap(needles.network(), tiny.word_tokenizer())
    rows = found.tables["trials"].query("right and depth < 0.5")
    folder, right = found.save(tmp_path), {}
    for share in (0, 1 / 36):
        for prompt, reply in zip(rows["prompt"], rows["reply"], strict=True):
            ids = torch.tensor([model.tokenizer.encode(prompt)])
            with lesion.retrieval_cache(model, folder, share=share, window=2, by="locos") as cache:
                model.hf_model(ids[:, :-1], past_key_values=cache)
                token = model.hf_model(ids[:, -1:], past_key_values=cache).logits.argmax()
            right.setdefault(share, []).append(model.tokenizer.decode(token).strip() == reply.split()[0])
    assert all(right[1 / 36])
    assert not all(right[0])


@pytest.mark.parametrize("column", ["token_matching", "token_matching_literal"])
@torch.no_grad()
def test_by_default_a_head_that_only_copies_keeps_the_context_too(found, column):
    model, ids = tiny.model("gpt2"), prompts()[:1]
    table = pd.DataFrame(
        {"unit": map(str, model.heads), "attention": 0.0, "token_matching": 0.0, column: 0.0}
    )
    table.loc[[0, 1], "attention"], table.loc[5, column] = [9.0, 1.0], 0.01
    wanted = table.assign(attention=table.index.isin([0, 5]) * 1.0)
    logits = []
    for scores, by in ((table, {}), (wanted, {"by": "attention"}), (table, {"by": "attention"})):
        result = replace(found, tables={"scores": scores})
        with lesion.retrieval_cache(model, result, share=2 / len(table), window=1, **by) as cache:
            logits.append(generate(model, ids, past_key_values=cache).logits[1])
    assert logits[0].equal(logits[1])
    assert not torch.allclose(logits[0], logits[2], atol=1e-4)


def test_misuse_is_named(found):
    model, ids = tiny.model("llama"), prompts()
    result = ranking(found, model)
    with (
        lesion.retrieval_cache(model, result) as cache,
        pytest.raises(lesion.LesionError, match="give that cache"),
    ):
        model.hf_model(ids, past_key_values=DynamicCache())
    with pytest.raises(lesion.LesionError, match="only inside its `with` block"):
        model.hf_model(ids, past_key_values=cache)
    for given, options, message in [
        (found, {}, "heads are not those of"),
        (["L1H0"], {}, "needs a result"),
        (result, {"share": 25}, "share cannot be 25"),
        (result, {"by": "luck"}, "Use one of: both, attention, locos"),
        (result, {"window": -1}, "window cannot be -1"),
    ]:
        with pytest.raises(lesion.LesionError, match=message):
            lesion.retrieval_cache(model, given, **options)


def test_a_latent_cache_is_refused_since_splitting_it_would_take_more_memory(found):
    sizes = dict.fromkeys(
        ("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8
    )
    model = tiny.wrap(tiny.network("minicpm3", num_key_value_heads=4, intermediate_size=48, **sizes))
    if model.hf_model(prompts()).past_key_values.layers[0].keys.shape[1] > 1:
        pytest.skip("This transformers caches each head's keys.")
    with (
        lesion.retrieval_cache(model, ranking(found, model)) as cache,
        pytest.raises(lesion.LesionError, match="one latent for all heads"),
    ):
        model.hf_model(prompts(), past_key_values=cache)
