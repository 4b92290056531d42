"""Every kind of edit, on every family, against the plain twin."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from lesion.data.tokens.examples import Example
from lesion.engine.forward.edits import (
    CLEAN,
    INTACT,
    Affine,
    From,
    Function,
    Intervention,
    Resample,
    UnitEdit,
    Zero,
    ablate,
    value_points,
)
from lesion.engine.forward.passes import frozen_heads
from lesion.engine.forward.runner import running
from lesion.engine.measure import attribution, capture, generation, sweep
from lesion.engine.measure.means import mean_outputs
from lesion.engine.reference import plain
from lesion.stats.seeds import stream
from lesion.units import Kind, Target, parse_target
from tests import tiny

UNITS = [
    *("1.resid_pre", "1.attn_out", "1.resid_mid", "L1MLP", "1.resid_post", "3.resid_mid", "3.resid_post"),
    *("L1H2", "L3H1", "2.heads", "L1N5", "3.neurons"),
    *("L1H2.q", "2.q", "L1H2.k", "L1KV1.k", "2.k", "L1H3.v", "L2KV0.v"),
]
ROUTES = ["1.route@-1:part", "L2H1.route@all:0", "0.route@part", "3.route@-1+continuation:0+-1"]
RAW_QUERIES = ["L2H1.q_raw", "1.q_raw@-1"]
PLACES = ["", "@-1", "@part", "@0+continuation"]

every_family = pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.UNEVEN])


def targets(model, names):
    return [target for target in map(parse_target, names) if not model.anatomy.obstacle(target.point)]


def mean_of(runner, examples):
    model = runner.model
    points = [point for kind in Kind for point in model.points(kind) if not model.anatomy.obstacle(point)]
    return mean_outputs(runner, examples, set(value_points(points)))


def assert_twins(model, examples, edit_sets, memory=None):
    """Returns how far each set of edits moved the logits."""
    with running(model, memory) as runner:
        interventions = [Intervention(edits) for edits in edit_sets(mean_of(runner, examples))]
        found = sweep.measure(runner, examples, interventions)
    expected = plain.measure(model, examples, interventions)
    for index, intervention in enumerate(interventions):
        # Printing a mean's tables would take longer than the passes.
        edits = [(str(edit.target), type(edit.replacement).__name__) for edit in intervention.edits]
        for name in ("metric", "energy"):
            pair = getattr(found, name)[index], getattr(expected, name)[index]
            np.testing.assert_allclose(*pair, 1e-4, 1e-4, False, str(edits))
    return found.energy.max(1)


@every_family
def test_each_unit_and_each_replacement(family):
    model, examples = tiny.model(family), tiny.examples(3, seed=len(family), answers=1)

    def edit_sets(mean):
        # Replacements and places take turns, and each family starts at another.
        for turn, name in enumerate(UNITS, tiny.number(family)):
            # In the last layer, only an edit at the last token can move its logits.
            places = PLACES[:2] if parse_target(name).layer == 3 else PLACES
            for target in targets(model, [name + places[turn % len(places)]]):
                shape = model.anatomy.shape(target.point)[target.index is not None :]
                steer = Affine(1, torch.randn(shape[-1:], generator=torch.Generator().manual_seed(turn)))
                replacements = [Zero(), mean, Resample(), Affine(-0.5), steer, Function(torch.cos)]
                yield ablate([target], replacements[turn % len(replacements)])
        for turn, target in enumerate(targets(model, [*ROUTES, *RAW_QUERIES]), tiny.number(family)):
            yield ablate([target], (Zero(), mean, Resample())[turn % 3])

    assert (assert_twins(model, examples, edit_sets) > 1e-8).mean() > 0.8


@every_family
def test_paths_and_frozen_parts(family):
    model, examples = tiny.model(family), tiny.examples(2, seed=1, answers=1)
    frozen = frozenset(map(frozen_heads, (1, 2, 3)))

    def edit_sets(mean):
        senders = ("L0H1", Resample()), ("L0H2@-1", Zero()), ("L0MLP@part+-1", mean)
        sender, replacement = senders[tiny.number(family) % (2 if family in tiny.UNEVEN else 3)]
        path = ablate(targets(model, [sender]), replacement) | frozen
        yield path
        yield path | ablate(targets(model, ["L0N1", "L1MLP", "L3MLP"]), CLEAN)
        # Where values are shared, layer 2 has layer 0's, which no sender can reach.
        for receivers in (
            ["L2H1.q", "L3H0.q@-1"],
            ["L1H2.k"],
            [f"L{3 if family in tiny.UNEVEN else 2}KV1.v"],
        ):
            yield ablate(targets(model, receivers), From(path))
        yield ablate(targets(model, ["L0H1"]), Zero()) | ablate(targets(model, ["2.route@-1"]), CLEAN)

    assert assert_twins(model, examples, edit_sets).min() > 1e-9


@pytest.mark.parametrize("seed", range(len(tiny.FAMILIES)))
def test_random_mixtures_of_edits(seed):
    rng = random.Random(seed)
    model = tiny.model(list(tiny.FAMILIES)[seed])
    examples = tiny.examples(3, seed, answers=seed % 3)

    def edit_sets(mean):
        for _ in range(4):
            # One edit a point, since edits of a group and of its heads have their own order.
            chosen = targets(model, [name + rng.choice(PLACES) for name in rng.sample(UNITS, 3)])
            chosen = [*{t.point: t for t in chosen}.values(), *targets(model, rng.sample(ROUTES * 2, 2))]
            choices = [Zero(), mean, Resample(), CLEAN]
            yield frozenset(UnitEdit(t, rng.choice(choices), order) for order, t in enumerate(chosen))

    assert assert_twins(model, examples, edit_sets, memory=rng.choice([None, 200_000])).max() > 1e-4


@every_family
def test_capture(family):
    model, examples = tiny.model(family), tiny.examples(3, seed=2, answers=0)
    edits = ablate(targets(model, ["L0H1@part", "1.route@-1:0", "L2H1.k"]), Zero())
    wanted = targets(model, [*UNITS, "1.resid_pre@part", "1.route", "L1H3.route@-1:part", "L2H1.k", "L2H0.k"])
    with running(model) as runner:
        found = capture.capture(runner, examples, wanted, edits)
    for row, example in enumerate(examples):
        values = plain.PlainPass(tiny.on_cpu(model), example, edits).values
        for target in wanted:
            expected = values[target.point][example.positions(target.at)]
            if target.index is not None:
                group = model.n_heads // model.anatomy.kv_heads(target.layer)
                expected = expected[:, target.index * (group if target.grouped else 1)]
            if target.kind is Kind.ROUTE:
                expected = expected[..., example.positions(target.keys)]
            torch.testing.assert_close(found[target][row], expected, atol=1e-4, rtol=1e-4, msg=str(target))


@every_family
def test_generation(family):
    model, examples = tiny.model(family), tiny.examples(3, seed=3, answers=0)
    examples.append(replace(examples[0], row=3))
    steering = ablate(targets(model, ["1.resid_pre@continuation", "L2H0.v"]), Affine(0.5, torch.tensor(1.0)))
    with running(model) as runner:
        cached = steering | ablate(targets(model, ["L0H1", "2.route@all:part"]), mean_of(runner, examples))
        cases = [INTACT, cached | ablate(targets(model, ["L1H1@part"]), Resample())]
        cases.append(ablate(targets(model, ["1.heads"]), Resample()) | {frozen_heads(3)})
        decoding = generation.Decoding(4, stop=range(8), temperature=0.7, seed=1)
        found = [generation.generate(runner, examples, edits, decoding) for edits in cases]
    for edits, made in zip(cases, found, strict=True):
        for example, tokens in zip(examples, made, strict=True):
            logits = plain.logits(model, example, edits, tokens[:-1])[-len(tokens) :]
            noise = [
                stream(1, f"token {step}", example.row).gumbel(size=tiny.VOCABULARY) for step in range(4)
            ]
            assert list(tokens) == (logits.numpy() / 0.7 + noise[: len(tokens)]).argmax(1).tolist()
            assert min(tokens[:-1], default=8) >= 8
            assert len(tokens) == 4 or tokens[-1] < 8


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_attribution_sums_to_the_logit_before_the_cap(family):
    model = tiny.model(family)
    examples = [replace(e, answers=((5, 3),), wrong_answers=((5, 4),)) for e in tiny.examples(3)]
    with running(model) as runner:
        parts, logits = attribution.attribute(runner, examples)
    seen = []
    with model.hf_model.get_output_embeddings().register_forward_hook(
        lambda *call: seen.append(call[2][0, -1])
    ):
        for example in examples:
            plain.logits(model, example, after=(5,))
    expected = [float(row[3] - row[4]) for row in seen]
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    np.testing.assert_allclose(parts.sum(0), expected, atol=1e-4)
    assert np.abs(parts[:-1]).max(1).min() > 1e-4


def test_a_heads_attribution_under_post_norms_has_its_closed_form():
    model, example = (
        tiny.model("gemma2"),
        replace(tiny.examples(1)[0], answers=((3,),), wrong_answers=((4,),)),
    )
    body, values = (
        tiny.on_cpu(model).hf_model.model,
        plain.PlainPass(tiny.on_cpu(model), example, INTACT).values,
    )
    layer, heads = body.layers[1], values[1, Kind.HEADS][-1]

    def frozen(norm, part, whole):
        return (1 + norm.weight) * part / (whole.square().mean() + norm.eps).sqrt()

    weight = layer.self_attn.o_proj.weight
    write = frozen(layer.post_attention_layernorm, weight[:, 32:48] @ heads[2], weight @ heads.flatten())
    direction = tiny.on_cpu(model).hf_model.lm_head.weight[3] - tiny.on_cpu(model).hf_model.lm_head.weight[4]
    expected = direction @ frozen(body.norm, write, values[3, Kind.RESID_POST][-1])
    with running(model) as runner:
        parts, _ = attribution.attribute(runner, [example])
    assert parts[attribution.part_names(model).index("L1H2"), 0] == pytest.approx(expected.item(), abs=1e-5)


def test_a_late_edit_computes_only_the_tokens_from_there_on():
    model, calls = tiny.on_cpu(tiny.model("gpt2")), []
    example = replace(tiny.examples(1)[0], context=tuple(range(10)), answers=(), wrong_answers=())
    example = replace(example, donor=(*range(5), 40, *range(6, 10)))
    late, unchanged = (ablate([Target(1, Kind.RESID_PRE, at=(p,))], Resample()) for p in (7, 4))
    with running(model) as runner:
        layers = [block.attn.c_attn for block in model.hf_model.transformer.h]
        hooks = [m.register_forward_pre_hook(lambda _, args: calls.append(args[0].shape[1])) for m in layers]
        sweep.measure(runner, [example], [Intervention(late), Intervention(unchanged)])
        for hook in hooks:
            hook.remove()
    # The donor as far as it is needed, the intact pass, and three tokens through three layers.
    assert calls == [10] * 2 + [10] * 4 + [3] * 3


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox", "gemma2"])
def test_edits_that_spare_some_units_at_some_places(family):
    model, examples = tiny.model(family), tiny.examples(3, seed=5)
    spared = [
        Target(1, Kind.HEADS, spared=frozenset({(0, None), (2, ("part",)), (3, (-1,))})),
        Target(2, Kind.NEURONS, spared=frozenset({(5, None), (None, (-1,))})),
        Target(3, Kind.MLP_OUT, spared=frozenset({(None, ("part",))})),
    ]

    def edit_sets(mean):
        for replacement in (Zero(), mean, Resample()):
            yield ablate(spared, replacement)
        yield ablate(spared[:1], Zero())

    assert assert_twins(model, examples, edit_sets).min() > 1e-8


def test_sparing_heads_equals_zeroing_the_other_heads_columns():
    model, cut, context = tiny.model("llama"), tiny.network("llama"), (5, 0, 7, 8)
    cut.model.layers[1].self_attn.o_proj.weight.data.view(32, 4, 16)[:, [1, 3]] = 0
    edits = ablate([Target(1, Kind.HEADS, spared=frozenset({(0, None), (2, None)}))], Zero())
    with running(model) as runner:
        found = sweep.measure(runner, [Example(0, context, ((9,),))], [Intervention(edits)])
    expected = cut(torch.tensor([context])).logits[0, -1].log_softmax(-1)[9].item()
    assert found.metric[0, 0] == pytest.approx(expected, abs=1e-5)
