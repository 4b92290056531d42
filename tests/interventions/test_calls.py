import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import lesion
from lesion import Edit, LesionError
from lesion.papers.planted import WORDS, key_prompts, word_tokenizer
from tests import tiny

SHORT, LONG = "k1 w2 ?", "w3 w4 k5 w1 <s> w7 w8 w9 ?"


def ids(text):
    return torch.tensor([[WORDS.index(word) for word in text.split()]])


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_nothing_and_a_pad_token_in_a_prompt_stays_a_token(side):
    tokenizer = word_tokenizer()
    tokenizer.pad_token, tokenizer.eos_token, tokenizer.padding_side = "<s>", "<s>", side
    network = tiny.network("gpt2")
    found = lesion.run(tiny.wrap(network, tokenizer), [SHORT, LONG])
    expected = torch.cat([network(ids(text)).logits[:, -1] for text in (SHORT, LONG)])
    torch.testing.assert_close(found.logits, expected, atol=1e-4, rtol=0)
    assert found.token_ids == [ids(text)[0].tolist() for text in (SHORT, LONG)]


@torch.no_grad()
def test_sites_equal_a_hand_written_block():
    model, vector = tiny.model("gpt2"), torch.linspace(-1, 1, 32)
    body, expected = tiny.on_cpu(model).hf_model.transformer, {}
    block = body.h[3]
    x = expected["blocks.3.hook_resid_pre"] = (
        tiny.on_cpu(model).hf_model(ids(LONG), output_hidden_states=True).hidden_states[3]
    )
    expected["3.attn_out"] = block.attn(block.ln_1(x))[0]
    x = expected["3.resid_mid"] = 2 * (x + expected["3.attn_out"] + vector)
    expected["3.neurons"] = block.mlp.act(block.mlp.c_fc(block.ln_2(x)))
    expected["L3MLP"] = block.mlp.c_proj(expected["3.neurons"])
    expected["3.resid_post"] = x + expected["L3MLP"]

    edits = [Edit.add("3.resid_mid", vector.numpy()), Edit.scale("3.resid_mid", 2)]
    found = lesion.capture(model, [LONG], units=list(expected), edits=edits)
    torch.testing.assert_close(
        {name: value[0][None] for name, value in found.items()}, expected, atol=1e-4, rtol=1e-4
    )
    # The last site comes before the final norm.
    logits = tiny.on_cpu(model).hf_model.lm_head(body.ln_f(expected["3.resid_post"][:, -1]))
    torch.testing.assert_close(lesion.run(model, [LONG], edits=edits).logits, logits, atol=1e-4, rtol=0)


def test_attention_rows_equal_the_models_own():
    network = tiny.network("mistral")
    network.set_attn_implementation("eager")
    expected = network(ids(LONG), output_attentions=True).attentions[2][0]
    found = lesion.capture(tiny.wrap(network), [SHORT, LONG], units="2.route@-1, L2H1.route@-1:1+2")
    torch.testing.assert_close(found["2.route@-1"][1], expected[:, -1][None])
    torch.testing.assert_close(found["L2H1.route@-1:1+2"][0], found["2.route@-1"][0][:, 1, 1:])


@torch.no_grad()
def test_attention_rows_sum_to_one_where_all_scores_are_huge():
    network = tiny.network("gpt2")
    network.set_attn_implementation("eager")
    # Every score is 8 × 200² / √8, or 113,000, so each query's weight is spread evenly.
    projection = network.transformer.h[0].attn.c_attn
    projection.weight[:, :64], projection.bias[:64] = 0, 200
    expected = network(ids(LONG), output_attentions=True).attentions[0][0].transpose(0, 1)
    (found,) = lesion.capture(tiny.wrap(network), [LONG], units="0.route")["0.route"]
    torch.testing.assert_close(found.sum(-1), torch.ones(9, 4), atol=1e-6, rtol=0)
    torch.testing.assert_close(found, expected)


@torch.no_grad()
def test_attention_rows_leave_a_sink_its_weight():
    sizes = {"head_dim": 16, "num_key_value_heads": 2, "intermediate_size": 48, "num_local_experts": 4}
    network = tiny.network("gpt_oss", **sizes)
    expected = network(ids(LONG), output_attentions=True).attentions[1][0].transpose(0, 1)
    (found,) = lesion.capture(tiny.wrap(network), [LONG], units="1.route")["1.route"]
    assert expected[0].sum(-1).min() < 0.9
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_kv_head_reaches_its_own_query_heads_alone():
    model = tiny.model("llama")
    before = lesion.capture(model, [LONG], units="1.heads")["1.heads"][0]
    for unit, reached in (("L1KV1.v", [2, 3]), ("L1KV1.k", [2, 3]), ("L1H2.v", [2])):
        after = lesion.capture(model, [LONG], units="1.heads", edits=Edit.zero(unit))["1.heads"][0]
        assert ((after - before).abs().amax((0, 2)) > 1e-5).nonzero()[:, 0].tolist() == reached


def test_cutting_routes_equals_masking_them_and_keeps_the_window():
    model, steps = tiny.model("mistral"), torch.arange(9)
    seen = (steps[:, None] >= steps) & (steps[:, None] - steps < 4)
    seen[8, 6] = False
    expected = tiny.on_cpu(model).hf_model(ids(LONG), attention_mask=seen[None, None]).logits[:, -1]
    found = lesion.run(model, [LONG], edits=Edit.zero([f"{layer}.route@-1:6" for layer in range(4)]))
    torch.testing.assert_close(found.logits, expected, atol=1e-4, rtol=0)


def test_patching_the_only_differing_key_in_every_layer_gives_the_counterfactuals_logits():
    model, row = tiny.model("qwen3"), {"prompt": "w1 w2 k1 ?", "counterfactual": "w1 w2 k2 ?"}
    patched = lesion.run(model, [row], edits=Edit.resample([f"{layer}.route@-1:2" for layer in range(4)]))
    torch.testing.assert_close(patched.logits, lesion.run(model, ["w1 w2 k2 ?"]).logits, atol=1e-4, rtol=0)


def test_ways_to_say_the_same_edit_agree():
    model, others = tiny.model("gpt2"), ["w1 k2 ?", "w5 k3 ?"]
    values = lesion.capture(model, others, units="L1H2@-1")["L1H2@-1"]
    mean = torch.cat(values).mean(0, keepdim=True)
    ways = [
        Edit.mean("L1H2@-1", over=others),
        Edit.set("1.2@2", mean),
        Edit.apply("L1H2@-1", lambda x: x * 0 + mean),
    ]
    first, *rest = (lesion.run(model, [SHORT], edits=edit).logits for edit in ways)
    assert not torch.allclose(first, lesion.run(model, [SHORT]).logits, atol=1e-3)
    for logits in rest:
        torch.testing.assert_close(logits, first)


def test_steering_while_generating_equals_a_hook():
    network, vector = (
        tiny.network("llama", eos_token_id=None, vocab_size=len(WORDS)),
        torch.linspace(-3, 3, 32),
    )
    model = tiny.wrap(network)
    found = lesion.generate(model, [SHORT, LONG], edits=Edit.add("1.resid_post", vector), max_new_tokens=8)
    assert found != lesion.generate(model, [SHORT, LONG], max_new_tokens=8)
    network.model.layers[1].register_forward_hook(lambda _, args, output: output + vector)
    for text, made in zip((SHORT, LONG), found, strict=True):
        tokens = network.generate(
            ids(text), attention_mask=torch.ones_like(ids(text)), max_new_tokens=8, do_sample=False
        )
        assert (text + made).split() == [WORDS[token] for token in tokens[0]]


@pytest.mark.filterwarnings("ignore:The model gave its stop token")
def test_sampling_follows_the_distribution():
    model = tiny.wrap(tiny.network("gpt2", vocab_size=len(WORDS)))
    words = lesion.generate(model, [SHORT] * 600, max_new_tokens=1, temperature=2.0)
    expected = (lesion.run(model, [SHORT]).logits[0] / 2).softmax(-1)[1:]
    np.testing.assert_allclose([words.count(f" {word}") / 600 for word in WORDS[1:]], expected, atol=0.06)


def test_chat_ids_are_the_tokenizers_own():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = lesion.wrap(tiny.network("llama", vocab_size=len(tokenizer)), tokenizer)
    talk = [{"role": "user", "content": "Name a user."}]
    own = tokenizer.apply_chat_template(talk, add_generation_prompt=True, return_dict=False)
    for prompts in (["Name a user."], [talk], [{"messages": talk, "answer": "Ada"}]):
        assert lesion.run(model, prompts, chat=True).token_ids == [own]


@pytest.mark.parametrize(
    ("family", "make", "message"),
    [
        ("gpt2", lambda: Edit.zero("99.resid_pre"), "99.resid_pre is out of range"),
        ("gpt2", lambda: Edit.zero("L0N999"), "neurons 0 to 127"),
        ("llama", lambda: Edit.zero("L0KV2.k"), "KV heads 0 to 1"),
        ("gpt_neox", lambda: Edit.zero("1.resid_mid"), "run in parallel"),
        ("qwen3_moe", lambda: Edit.zero("L1N0"), "mixture of experts"),
        ("gpt2", lambda: Edit.zero("L1H0@30"), "no position 30 at item"),
        ("gpt2", lambda: Edit.zero("1.route@-1:subject"), "no span 'subject'"),
        ("gpt2", lambda: Edit.zero("L1H0@1:3"), "only routes"),
        ("gpt2", lambda: Edit.zero("L1H0@continuation"), "No token follows"),
        ("gpt2", lambda: Edit.zero("1.route@0:1"), "come after"),
        ("gpt2", lambda: Edit.zero("1.residual"), "not a unit"),
        ("gpt2", lambda: Edit.zero(9.1), "float"),
        ("gpt2", lambda: Edit.scale("1.route", 2), "cannot take the route"),
        ("gpt2", lambda: Edit.add("L1H0", torch.ones(32)), r"shape \[32\].*\[8\]"),
        ("gpt2", lambda: Edit.add("L1H0", float("nan")), "not finite"),
        ("gpt2", lambda: Edit.apply("L1H0", torch.mean), "same shape"),
        ("gpt2", lambda: "L1H0", "not an edit"),
    ],
)
def test_an_edit_that_cannot_fire_raises(family, make, message):
    with pytest.raises(LesionError, match=message):
        lesion.run(tiny.model(family), key_prompts(2), edits=make())


def test_a_later_edit_undoes_a_cut():
    model, route = tiny.model("llama"), "1.route@-1:1"
    intact, cut, restored = (
        lesion.run(model, [LONG], edits=edits).logits
        for edits in (None, Edit.zero(route), [Edit.zero(route), Edit.freeze(route)])
    )
    assert not torch.allclose(cut, intact, atol=0.01)
    torch.testing.assert_close(restored, intact, atol=1e-4, rtol=0)


@pytest.mark.parametrize("unit", ["1.v@-1", "L1H2@-1", "L1N3@-1"])
def test_what_capture_gives_can_be_set(unit):
    model = tiny.wrap(tiny.network("llama", num_key_value_heads=1))
    values = lesion.capture(model, [SHORT], units=unit)[unit]
    for edit in (Edit.set(unit, values), Edit.set(unit, values[0][0])):
        torch.testing.assert_close(lesion.capture(model, [LONG], units=unit, edits=edit)[unit], values)


def test_a_mean_over_single_tokens_is_their_mean():
    model, unit = tiny.model("llama"), "1.resid_pre"
    expected = torch.cat(lesion.capture(model, ["w1", "w2"], units=unit)[unit]).mean(0)
    (found,) = lesion.capture(model, [SHORT], units=unit, edits=Edit.mean(unit, over=["w1", "w2"]))[unit]
    torch.testing.assert_close(found, expected.expand(3, -1))


def test_other_mistakes_are_named(planted):
    with pytest.raises(LesionError, match="context of 32"):
        lesion.generate(planted, [SHORT], max_new_tokens=31)
    rows = [{"prompt": "w0 w1", "answer": "k1 k2 k3"}, {"prompt": "w2 " * 32, "answer": "k1"}]
    with pytest.raises(LesionError, match="or its donor, leaves no room for its answer"):
        lesion.run(planted, rows, edits=Edit.resample("L1H0"))
    for call in (lesion.run, lesion.generate):
        with pytest.raises(LesionError, match="function of your own"):
            call(planted, [SHORT], edits=Edit.apply("L1H0", lambda x: x * torch.nan))
    with pytest.raises(LesionError, match="no chat template"):
        lesion.run(planted, [SHORT], chat=True)
    with pytest.warns(UserWarning, match="unknown token"):
        lesion.run(planted, ["k1 zebra"])
