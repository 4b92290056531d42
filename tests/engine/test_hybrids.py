"""Models with recurrent layers between gated attentions. Layers 0 and 2 are recurrent here."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

import lesion
from lesion import Edit, LesionError
from lesion.data.tokens.examples import Example
from lesion.engine.forward import stacking
from lesion.engine.forward.edits import INTACT, Affine, Intervention, Resample, Zero, ablate
from lesion.engine.forward.mask import every
from lesion.engine.forward.runner import running
from lesion.engine.measure import attribution, generation, gradients, sweep
from lesion.engine.reference import plain
from lesion.methods.retrieval import finding
from lesion.methods.retrieval.contributions import contributions
from lesion.methods.retrieval.questions import QuestionSet
from lesion.papers.planted import key_prompts
from lesion.stats import overlap
from lesion.units import HookPoint, Kind, Target, parse_target
from tests import needles, probes, released, tiny
from tests.engine import test_screen
from tests.engine.test_sweep import assert_same

LINEAR = {f"linear_{name}_head_dim": 8 for name in ("key", "value")}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}


@cache
def hybrid():
    sizes = {"head_dim": 16, "num_key_value_heads": 2, "intermediate_size": 48, "vocab_size": 50}
    layers = ["linear_attention", "full_attention"] * 2
    return tiny.wrap(tiny.network("qwen3_5_text", layer_types=layers, **sizes, **LINEAR))


def edits(names, replacement=None):
    return ablate([parse_target(name) for name in names.split()], replacement or Zero())


@pytest.mark.parametrize("stack", [1, 4])
def test_edits_equal_the_plain_twin(stack, monkeypatch):
    monkeypatch.setattr(stacking, "stack_size", lambda *_: stack)
    names = ["0.attn_out", "L1H2", "2.resid_mid", "L0N3@part", "2.resid_pre@-1", "L1KV0.v@part", "L3H1.q"]
    interventions = [Intervention(edits(name, (Zero(), Resample())[n % 2])) for n, name in enumerate(names)]
    interventions.append(Intervention(edits("1.route@-1:0"), edits("L0MLP")))
    examples = tiny.examples(3, answers=1)
    with running(hybrid()) as runner:
        found = sweep.measure(runner, examples, interventions)
    assert found.energy.max(1).min() > 1e-5
    assert_same(found, plain.measure(hybrid(), examples, interventions), 2e-4)


def test_generation_equals_the_plain_twin():
    examples, steering = tiny.examples(3, answers=0), edits("1.resid_pre@continuation", Affine(0.5))
    with running(hybrid()) as runner:
        made = generation.generate(runner, examples, steering, generation.Decoding(4))
    for example, tokens in zip(examples, made, strict=True):
        assert tuple(plain.logits(hybrid(), example, steering, tokens[:-1])[-4:].argmax(1).tolist()) == tokens


def test_the_parts_sum_to_the_logit_and_a_gated_heads_writes_to_its_part():
    model, example = hybrid(), Example(0, (3, 4, 5, 6), ((7,),), ((8,),))
    bare = [replace(example, answers=(), wrong_answers=())]
    with running(model) as runner:
        parts, _ = attribution.attribute(runner, [example])
        right, wrong = (contributions(runner, bare, [[(3, token)]])[0].writes for token in (7, 8))
    logits = plain.logits(model, example)[-1]
    assert parts.sum() == pytest.approx(float(logits[7] - logits[8]), abs=1e-4)
    np.testing.assert_allclose((right - wrong).sum(-1).T, parts[:8], atol=1e-4)


def test_the_screen_of_routes_passes_through_the_gate():
    model, examples, point = hybrid(), test_screen.one_token_answers(4)[:1], HookPoint(1, Kind.ROUTE)
    _, found = test_screen.estimate(model, examples, point, [(-1,)], [(-1,)], "zero")
    site, cut = HookPoint(1, Kind.HEADS), edits("1.route@-1:-1")
    before, after = (plain.PlainPass(model, examples[0], own).values[site] for own in (INTACT, cut))
    assert found[0, 0] == pytest.approx(test_screen.slope(model, examples[0], site, after - before), rel=0.02)


def test_gradient_scores_skip_the_layers_without_heads():
    model, examples = hybrid(), test_screen.one_token_answers(1)
    ablations, last = every(model, Kind.HEADS, Zero()), {HookPoint(3, Kind.HEADS): Zero()}
    with running(model) as runner:
        found = gradients.attribution_scores(runner, examples, INTACT, ablations)
        np.testing.assert_allclose(
            found[0], gradients.estimate_slopes(runner, examples, ablations), atol=1e-5
        )
        np.testing.assert_allclose(
            found[:, 4:], gradients.attribution_scores(runner, examples, INTACT, last), atol=1e-5
        )


def test_a_path_passes_through_no_recurrent_layer():
    found = lesion.sweep(hybrid(), key_prompts(2), to="logits", ablation="zero", layers=1, progress=False)
    frozen = Edit.freeze(["2.attn_out", "3.heads"])
    cut, intact = (
        lesion.run(hybrid(), key_prompts(2), edits=own) for own in ([Edit.zero("L1H2"), frozen], ())
    )
    effect = found.tables["scores"].set_index("unit")["effect"]["L1H2"]
    assert effect == pytest.approx(float((cut.metric - intact.metric).mean()), abs=1e-4)


def test_a_pruned_hybrid_loads_with_those_heads_gone(tmp_path):
    options = {"length": 16, "windows": 2, "eval_windows": 2, "sparsity": 0.25, "compensation": "none"}
    result = lesion.prune(hybrid(), released.TEXT, progress=False, **options)
    pruned, removed = lesion.load(result.save(tmp_path) / "model"), result.summary["removed"]
    expected = lesion.run(hybrid(), key_prompts(2), edits=Edit.zero(removed)).logits
    torch.testing.assert_close(lesion.run(pruned, key_prompts(2)).logits, expected, atol=1e-4, rtol=0)
    small, ids = lesion.load_pruned(tmp_path / "compact"), torch.arange(5)[None]
    torch.testing.assert_close(small(ids).logits, pruned.hf_model(ids).logits, atol=1e-4, rtol=0)


def test_an_audit_says_that_it_leaves_the_recurrent_layers_on():
    rows = key_prompts(8)
    result = lesion.audit(hybrid(), rows, circuit="L1H0", skip="specific,robust", progress=False)
    assert "every recurrent layer" in result.summary["left_intact"]


def test_what_a_recurrent_layer_lacks_is_refused():
    assert [str(head) for head in hybrid().heads[3:5]] == ["L1H3", "L3H0"]
    for call in (
        lambda: hybrid().check_target(Target(2, Kind.HEADS, 0)),
        lambda: lesion.probe(hybrid(), probes.prompts(40), target="key", routes=True),
    ):
        with pytest.raises(LesionError, match="is recurrent"):
            call()


def test_retrieval_names_and_evicts_only_layers_with_attention(monkeypatch):
    # A random model answers nothing, so every reply is taken as right.
    monkeypatch.setattr(overlap, "is_right", lambda *_: True)
    monkeypatch.setattr(finding, "obstacle", lambda *_: None)
    monkeypatch.setattr(
        QuestionSet, "answer_steps", lambda own, n, _: [(len(own.examples[n].context) - 1, 5)]
    )
    options = needles.OPTIONS | {"trials": 16, "cache": True, "progress": False}
    tables = lesion.find_retrieval_heads(hybrid(), needles.NEEDLES, **options).tables
    by_head = tables["scores"].set_index("unit")["score"]
    assert set(tables["groups"]["unit"]) == {"L1KV0", "L1KV1", "L3KV0", "L3KV1"}
    by_layer = tables["layers"].set_index("layer")["score"]
    assert by_layer.to_dict() == pytest.approx({n: by_head.filter(like=f"L{n}H").sum() for n in (1, 3)})
    assert tables["cache"]["n_groups"].max() == 4
