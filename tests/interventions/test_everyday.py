"""Everyday work that would otherwise need hooks, each against those hooks."""

import json
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import lesion
from lesion import Edit, LesionError
from lesion.papers.planted import key_prompts
from tests import circuits, tiny
from tests.interventions.test_calls import LONG, SHORT, ids

PAIRS = [
    {"prompt": f"w{i} w9 k1 k3 w2 ?", "counterfactual": f"w{i} w9 k2 k4 w2 ?", "span:keys": "k1 k3"}
    | {"answer": "k1", "wrong_answer": "k2"}
    for i in range(3)
]


def close(found, expected):
    torch.testing.assert_close(torch.as_tensor(found).float(), expected, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def model():
    return tiny.model("gpt2")


@pytest.fixture(scope="module")
def network(model):
    return tiny.on_cpu(model).hf_model


@contextmanager
def hooked(changes):
    """By module, a function from its [tokens, ...] output to a new one. Gives the outputs from before."""
    seen = {}

    def hook(module, _, output):
        seen[module] = output[0]
        return changes[module](output[0].clone())[None] if changes[module] else None

    handles = [module.register_forward_hook(hook) for module in changes]
    try:
        yield seen
    finally:
        for handle in handles:
            handle.remove()


def output_of(network, module, tokens):
    with hooked({module: None}) as seen, torch.no_grad():
        network(tokens)
    return seen[module]


def logits_with(network, tokens, changes):
    with hooked(changes):
        return network(tokens).logits[0, -1]


def put(positions, values):
    return lambda output: output.index_copy(0, torch.tensor(positions), values)


def difference(logits):
    return (logits[ids("k1")] - logits[ids("k2")]).item()


def test_keeping_the_prompts_that_the_model_gets_right():
    model, rows = circuits.network(), key_prompts(6)
    rows[1] |= {"answer": rows[1]["wrong_answer"], "wrong_answer": rows[1]["answer"]}
    output = lesion.run(model, rows)
    right = output.keep(output.correct)
    swept = lesion.sweep(model, right, units="mlps", progress=False)
    assert list(swept.tables["prompts"]["prompt"]) == [row["prompt"] for row in rows[:1] + rows[2:]]
    assert swept.summary["accuracy_clean"] == 1
    for chosen, message in ((output.metric > 99, "None of the 6"), ([0, 2], "True or False for each")):
        with pytest.raises(LesionError, match=message):
            output.keep(chosen)


@pytest.mark.parametrize(
    ("at", "places"), [("", slice(None)), ("@-1", slice(-1, None)), ("@0+2", slice(0, 3, 2))]
)
@torch.no_grad()
def test_each_prompt_is_patched_with_its_own_captured_values(model, network, at, places):
    donors, unit, mlp = ["k2 w5 ?", LONG.replace("k5", "k6")], f"1.mlp_out{at}", network.transformer.h[1].mlp
    values = lesion.capture(model, donors, units=unit)[unit]
    found = lesion.run(model, [SHORT, LONG], edits=Edit.set(unit, values)).logits
    for logits, text, donor in zip(found, (SHORT, LONG), donors, strict=True):
        positions = [*range(len(text.split()))][places]
        patch = put(positions, output_of(network, mlp, ids(donor))[positions])
        close(logits, logits_with(network, ids(text), {mlp: patch}))


def test_a_prompts_own_values_change_nothing_also_for_heads_layers_and_longer_answers(model):
    rows = [{"prompt": text, "answer": "k1 k2 k3"} for text in (SHORT, LONG)]
    captured = lesion.capture(model, rows, units="L1H2,*.attn_out,L2N5@-1")
    edits = [Edit.set(unit, values) for unit, values in captured.items()]
    close(lesion.run(model, rows, edits=edits).metric, lesion.run(model, rows).metric)
    for prompts, message in (
        (rows[::-1], r"row 0 have shape \[3, 8\].*needs \[9, 8\]"),
        (rows * 2, "4 prompts"),
    ):
        with pytest.raises(LesionError, match=message):
            lesion.run(model, prompts, edits=edits[0])


@torch.no_grad()
def test_denoising_runs_the_counterfactual_and_restores_from_the_prompt(model, network):
    found, mlp = (
        lesion.run(model, PAIRS, edits=Edit.resample("L1MLP@keys.last"), denoise=True),
        network.transformer.h[1].mlp,
    )
    for logits, row in zip(found.logits, PAIRS, strict=True):
        patch = put([3], output_of(network, mlp, ids(row["prompt"]))[3:4])
        close(logits, logits_with(network, ids(row["counterfactual"]), {mlp: patch}))
    with pytest.raises(LesionError, match="needs a column named 'counterfactual'"):
        lesion.run(model, [SHORT, LONG], denoise=True)


@pytest.mark.parametrize(
    ("units", "count"),
    [("heads,mlps", 20), ("queries,keys,values", 48), ("L1H2,L2MLP@-1,L0N3,embed@keys", 4)],
)
def test_a_sweep_of_a_list_on_top_of_other_edits(units, count):
    model, base = tiny.model("llama"), [Edit.scale("L0H1", 3), Edit.add("L1MLP@keys", 0.5)]
    result = lesion.sweep(model, PAIRS, units=units, edits=base, progress=False)
    before, scores = lesion.run(model, PAIRS, edits=base).metric, result.tables["scores"]
    assert len(scores) == count
    for unit, effect in zip(scores["unit"][::3], scores["effect"][::3], strict=True):
        close(effect, (lesion.run(model, PAIRS, edits=[*base, Edit.resample(unit)]).metric - before).mean())
    assert ("map" in result.figures()) == (count > 4)
    assert "edits=edits" in result.to_html()


@torch.no_grad()
def test_causal_tracing_restores_windows_of_layers_under_noise(model, network):
    result = lesion.sweep(
        model, PAIRS[:1], units="mlps", at="keys.last", noise="keys", window=2, progress=False
    )
    body, tokens = network.transformer, ids(PAIRS[0]["prompt"])
    noisy = lesion.capture(model, PAIRS[:1], units="embed", edits=Edit.noise("embed@keys"))["embed"][0]
    noise = noisy - output_of(network, body.drop, tokens)
    assert noise.any(1).tolist() == [False, False, True, True, False, False]
    assert noise[2:4].std() == pytest.approx(3 * body.wte(tokens[0, 2:4]).std(), rel=0.25)
    disturbed, scores = {body.drop: lambda _: noisy}, result.tables["scores"].set_index("layer")
    before = difference(logits_with(network, tokens, disturbed))
    for layer in range(4):
        mlps = [block.mlp for block in body.h[max(layer - 1, 0) : layer + 1]]
        restored = {mlp: put([3], output_of(network, mlp, tokens)[3:4]) for mlp in mlps}
        after = difference(logits_with(network, tokens, disturbed | restored))
        assert scores["effect"][layer] == pytest.approx(after - before, abs=1e-4)
    assert "Causal tracing" in result.to_html()


def test_turns_and_the_ends_of_spans_have_names():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = tiny.wrap(
        tiny.network("llama", vocab_size=len(tokenizer), max_position_embeddings=128), tokenizer
    )
    turns = [("user", "Hi"), ("assistant", "Hello"), ("user", "Name a big cat"), ("assistant", "The")]
    messages = [{"role": role, "content": content} for role, content in turns]
    places = ["user", "user.first", "user.last", "assistant"]
    for prompt, reply in ((messages, "The"), ("Name a big cat", "")):
        found = lesion.capture(model, [prompt], units=[f"token_ids@{at}" for at in places], chat=True)
        texts = [tokenizer.decode(own[0]) for own in found.values()]
        assert texts == ["Name a big cat", "Name", " cat", f"<|im_start|>assistant\n{reply}"]
    with pytest.raises(LesionError, match="Turns are named in messages"):
        lesion.capture(model, "Name a big cat", units="embed@user")


@torch.no_grad()
def test_every_layer_the_embeddings_the_final_norm_and_each_heads_result(model, network):
    body, tokens = network.transformer, ids(LONG)
    states, inputs = network(tokens, output_hidden_states=True).hidden_states, []
    with body.h[2].attn.c_proj.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0])):
        last = output_of(network, body.h[3], tokens)
    results = torch.einsum(
        "thd,hdw->thw", inputs[0].view(9, 4, 8), body.h[2].attn.c_proj.weight.view(4, 8, 32)
    )
    expected = {
        "*.resid_pre": torch.stack(states[:4], 2)[0],
        "blocks.*.hook_resid_pre@-1": torch.stack(states[:4], 2)[0, -1:],
        "embed": states[0][0],
        "hook_embed": body.wte(tokens[0]),
        "hook_pos_embed@2": body.wpe.weight[2:3],
        "final_norm": states[-1][0],
        "ln_final.hook_normalized": torch.nn.functional.layer_norm(last, (32,)),
        "blocks.2.attn.hook_result": results,
        "L2H1.result@-1": results[-1:, 1],
    }
    found = lesion.capture(model, [LONG], units=[*expected, "*.result", "L*H1.route"])
    for name, values in expected.items():
        close(found[name][0], values)
    close(found["*.result"][0][:, 2], results)
    assert found["L*H1.route"][0].shape == (9, 4, 9)
    with pytest.raises(LesionError, match="no position embeddings"):
        lesion.capture(tiny.model("llama"), [LONG], units="hook_pos_embed")
    with pytest.raises(LesionError, match=r"captured, but not edited.*L2H1"):
        Edit.zero("L2H1.result")


@torch.no_grad()
def test_capturing_while_generating(model, network):
    options = {"edits": Edit.scale("L1MLP@continuation", 3), "max_new_tokens": 4, "temperature": 1.0}
    found = lesion.capture(model, [SHORT], units="token_ids,2.mlp_out@continuation", **options)
    tokens, blocks = found["token_ids"][0], network.transformer.h
    assert model.tokenizer.decode(tokens[3:]) == lesion.generate(model, [SHORT], **options)[0].strip()
    with hooked({blocks[1].mlp: lambda output: torch.cat([output[:3], 3 * output[3:]])}):
        close(found["2.mlp_out@continuation"][0], output_of(network, blocks[2].mlp, tokens[None])[3:])


def test_token_ids_in_every_shape_are_run_as_they_are(model, tmp_path):
    short, long, expected = ids(SHORT)[0], ids(LONG)[0], lesion.run(model, [SHORT, LONG]).logits
    padded = {"input_ids": torch.stack([torch.cat([long[:6], short]), long])}
    padded["attention_mask"] = torch.tensor([[0] * 6 + [1] * 3, [1] * 9])
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"input_ids": x.tolist()}) for x in (short, long)))
    (tmp_path / "a.csv").write_text(f'token_ids\n"{short.tolist()}"\n"{long.tolist()}"\n')
    for prompts in (
        [short, long],
        [short.tolist(), long.numpy()],
        padded,
        tmp_path / "a.jsonl",
        tmp_path / "a.csv",
    ):
        close(lesion.run(model, prompts).logits, expected)
    for prompt in (short, short.tolist(), short[None], {"input_ids": short.tolist()}):
        close(lesion.run(model, prompt).logits, expected[:1])
    pairs = [row | {key: ids(row[key])[0].tolist() for key in ("prompt", "counterfactual")} for row in PAIRS]
    by_ids, by_text = (
        lesion.run(model, [{**row, "span:keys": None} for row in rows], edits=Edit.resample("L1MLP")).metric
        for rows in (pairs, PAIRS)
    )
    close(by_ids, by_text)
    for prompts, message in (
        ([[1, 999]], "token 999"),
        ([[1, -100]], "no token id"),
        (pairs, "mixes token ids"),
    ):
        with pytest.raises(LesionError, match=message):
            lesion.run(model, prompts)


def test_top_p_samples_only_the_likeliest_tokens_that_make_it_up(model):
    p, order = lesion.run(model, [SHORT]).logits[0].softmax(-1).sort(descending=True)
    nucleus = {model.tokenizer.decode([token]) for token in order[p.cumsum(0) - p < 0.4].tolist()}
    drawn = lesion.generate(model, [SHORT] * 150, max_new_tokens=1, temperature=1.0, top_p=0.4)
    assert {text.strip() for text in drawn} == nucleus
    with pytest.raises(LesionError, match="top_p is for sampling"):
        lesion.generate(model, [SHORT], top_p=0.4)


@torch.no_grad()
def test_removing_and_swapping_a_subspace(model, network):
    rows, mlp = (
        torch.tensor(np.random.default_rng(0).normal(size=(2, 32))).float(),
        network.transformer.h[1].mlp,
    )
    projector, toward = torch.linalg.pinv(rows) @ rows, torch.linspace(-1, 1, 32)
    donor = output_of(network, mlp, ids(PAIRS[0]["counterfactual"]))
    for edit, target in (
        (Edit.remove("L1MLP", rows, toward=toward), toward),
        (Edit.swap("L1MLP", rows), donor),
    ):
        expected = logits_with(
            network, ids(PAIRS[0]["prompt"]), {mlp: lambda x, y=target: x + (y - x) @ projector}
        )
        close(lesion.run(model, PAIRS, edits=edit).logits[0], expected)
    for directions, message in ((rows[:, :8], r"shape \[2, 8\]"), (rows[[0, 0]], "a mixture of the others")):
        with pytest.raises(LesionError, match=message):
            lesion.run(model, PAIRS, edits=Edit.remove("L1MLP", directions))


@pytest.mark.parametrize("verb", ["add", "swap", "apply"])
def test_gradients_reach_an_edits_tensor_and_no_weight(model, network, verb):
    vector, mlp = torch.linspace(-1, 1, 32).requires_grad_(), network.transformer.h[1].mlp
    donor = output_of(network, mlp, ids(PAIRS[0]["counterfactual"]))[2:4]
    change = {
        "add": lambda x: x + vector,
        "swap": lambda x: x + ((donor - x) @ vector)[:, None] * vector / vector.square().sum(),
        "apply": lambda x: x * vector,
    }[verb]
    edit = getattr(Edit, verb)("L1MLP@keys", change if verb == "apply" else vector)
    lesion.run(model, PAIRS[:1], edits=edit).metric.sum().backward()
    logits = logits_with(network, ids(PAIRS[0]["prompt"]), {mlp: lambda x: put([2, 3], change(x[2:4]))(x)})
    close(vector.grad, torch.autograd.grad(logits[ids("k1")] - logits[ids("k2")], vector)[0])
    assert all(weight.grad is None for weight in model.hf_model.parameters())
    with torch.no_grad():
        assert not lesion.run(model, PAIRS[:1], edits=edit).metric.requires_grad


def test_an_edit_that_is_made_once_follows_its_tensor_through_training(model):
    vector = torch.zeros(32, requires_grad=True)
    edit, optimiser, losses = Edit.add("2.resid_pre@-1", vector), torch.optim.Adam([vector], 0.1), []
    for _ in range(5):
        optimiser.zero_grad()
        losses.append(-lesion.run(model, PAIRS, edits=edit).metric.mean())
        losses[-1].backward()
        optimiser.step()
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] - 0.5
