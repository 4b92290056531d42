"""Models that treat a long text differently from a short one. Here, a text is long from 9 tokens on."""

from functools import cache

import pytest
import torch

import lesion
from lesion import Edit
from lesion.data.tokens.examples import Example
from lesion.engine.forward.edits import INTACT
from lesion.engine.forward.runner import running
from lesion.engine.measure.generation import Decoding, generate
from tests import tiny

PROMPTS = ["w1 " * 7 + "?", "w2 k1", "w1 " * 8 + "?", "w1 w1 k2 " * 7]


@cache
def long_rope():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 8}
    rope = {"rope_type": "longrope", "rope_theta": 100.0} | factors
    sizes = {"original_max_position_embeddings": 8, "max_position_embeddings": 32}
    return tiny.network("phi3", rope_parameters=rope, **sizes)


def llama_4():
    sizes = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 16, "intermediate_size_mlp": 16}
    return tiny.network("llama4_text", floor_scale=9, attn_scale=5.0, attention_chunk_size=4, **sizes)


@pytest.mark.parametrize("make", [long_rope, llama_4])
@torch.no_grad()
def test_short_and_long_prompts_together_give_their_own_passes(make):
    def halve(module, args):
        args[0][:, -2] /= 2

    network = make()
    found = lesion.run(tiny.wrap(network), PROMPTS, edits=Edit.scale("1.resid_pre@-2", 0.5))
    with network.model.layers[1].register_forward_pre_hook(halve):
        expected = [network(torch.tensor([ids])).logits[0, -1] for ids in found.token_ids]
    torch.testing.assert_close(found.logits, torch.stack(expected), atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_pass_over_early_tokens_alone_keeps_the_long_table():
    model, path = tiny.wrap(long_rope()), {"units": "L0H1", "at": 2, "to": "L2H0.k", "progress": False}
    found = lesion.sweep(model, PROMPTS[3:], **path).arrays["effects"]
    always = tiny.host_network(model)
    always.config.rope_parameters["short_factor"] = [4.0] * 4
    always = type(always)(always.config).eval()
    always.load_state_dict(long_rope().state_dict())
    expected = lesion.sweep(tiny.wrap(always), PROMPTS[3:], **path).arrays["effects"]
    assert abs(expected).max() > 1e-6
    torch.testing.assert_close(found, expected, atol=1e-7, rtol=1e-2)


@torch.no_grad()
def test_generated_text_may_outgrow_the_short_table():
    model = tiny.wrap(long_rope())
    examples = [
        Example(row, tuple(model.tokenizer.encode(text))) for row, text in enumerate([*PROMPTS, "w3"])
    ]
    with running(model) as runner:
        made = generate(runner, examples, INTACT, Decoding(8))
    for example, new in zip(examples, made, strict=True):
        for seen, token in enumerate(new):
            logits = long_rope()(torch.tensor([example.context + new[:seen]]), use_cache=False).logits
            assert logits[0, -1].argmax() == token


@pytest.mark.parametrize("more", [{"answer": "w3 w4"}, {"counterfactual": "w1 w2 w2 " + "w1 " * 5 + "?"}])
def test_a_prompt_whose_answer_or_counterfactual_has_the_other_table_is_refused(more):
    with pytest.raises(lesion.LesionError, match="passes 8 tokens"):
        lesion.sweep(tiny.wrap(long_rope()), [{"prompt": PROMPTS[0]} | more], progress=False)
