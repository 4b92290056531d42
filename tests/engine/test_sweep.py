from dataclasses import astuple, replace
from itertools import cycle

import numpy as np
import pytest
import torch

import lesion
from lesion.data.tokens.examples import Example
from lesion.engine.forward import kernels
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import INTACT, Intervention, Resample, Zero, ablate
from lesion.engine.forward.runner import running
from lesion.engine.measure import sweep
from lesion.engine.measure.means import mean_outputs
from lesion.engine.packing.prefix_tree import pack
from lesion.engine.reference import plain
from lesion.papers.planted import word_tokenizer
from lesion.units import Kind, parse_units
from tests import tiny


def ablations_with(replacement):
    base = ablate(parse_units("L1H2 L2H0"), replacement)
    singles = [ablate([head], replacement) for head in parse_units("L0H1 L1H3 L3H3")]
    return [
        Intervention(INTACT),
        Intervention(base),
        *(Intervention(edit, b) for b in (INTACT, base) for edit in singles),
    ]


def assert_same(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found.energy, expected.energy, atol=tolerance, rtol=0, equal_nan=False)
    np.testing.assert_allclose(found.metric, expected.metric, atol=tolerance, rtol=0, equal_nan=False)
    np.testing.assert_array_equal(found.correct, expected.correct)
    np.testing.assert_array_equal(found.top_choice, expected.top_choice)


@pytest.mark.parametrize(
    ("family", "ablation"), list(zip(tiny.FAMILIES, cycle(["zero", "mean", "resample"])))
)
def test_the_sweep_equals_its_plain_twin(family, ablation):
    model, examples = tiny.model(family), tiny.examples(3, seed=len(family))
    with running(model) as runner:
        replacement = {
            "zero": Zero(),
            "mean": mean_outputs(runner, examples, model.points(Kind.HEADS)),
            "resample": Resample(),
        }[ablation]
        found = sweep.measure(runner, examples, ablations_with(replacement))
    assert found.energy[1:].mean(1).min() > 2e-4
    assert_same(found, plain.measure(model, examples, ablations_with(replacement)))


@pytest.mark.parametrize("answers", [0, 1, 2])
def test_every_metric_equals_the_twin_under_mixed_edits(answers):
    model, examples = tiny.model("gpt2"), tiny.examples(7, answers, answers)
    with running(model) as runner:
        mixed = ablate(
            parse_units("L0H0"), mean_outputs(runner, examples, model.points(Kind.HEADS))
        ) | ablate(parse_units("L0H1"), Resample())
        interventions = [Intervention(mixed), Intervention(ablate(parse_units("L2H2"), Zero()), mixed)]
        found = sweep.measure(runner, examples, interventions)
    assert_same(found, plain.measure(model, examples, interventions))


def test_a_model_wide_enough_for_the_fast_kernels_equals_the_twin(monkeypatch):
    model = tiny.wrap(tiny.network("gpt2", hidden_size=256))
    examples, interventions = tiny.examples(4), ablations_with(Zero())
    expected = plain.measure(model, examples, interventions)
    for room in (2**30, 0):
        monkeypatch.setattr(kernels, "_PACKED_BYTES", room)
        with running(model) as runner:
            assert_same(sweep.measure(runner, examples, interventions), expected)


def test_ablation_equals_zeroing_the_projections_columns():
    model = tiny.model("llama")  # Its heads are 16 wide, not 32 / 4.
    cut = tiny.network("llama")
    cut.model.layers[1].self_attn.o_proj.weight.data[:, 32:48] = 0
    expected = cut(torch.tensor([[5, 0, 7, 8]])).logits[0, -1].log_softmax(-1)[9].item()
    with running(model) as runner:
        found = sweep.measure(
            runner, [Example(0, (5, 0, 7, 8), ((9,),))], [Intervention(ablate(parse_units("L1H2"), Zero()))]
        )
    assert found.metric[0, 0] == pytest.approx(expected, abs=1e-5)


def test_resampling_every_head_gives_the_donors_metric():
    model = tiny.model("gpt2")
    example = Example(0, (3, 4, 5, 9), ((7,),), donor=(6, 1, 2, 9))
    with running(model) as runner:
        patched = sweep.measure(runner, [example], [Intervention(ablate(model.heads, Resample()))])
        donor = sweep.measure(runner, [replace(example, context=example.donor)], [Intervention(INTACT)])
    assert patched.metric == pytest.approx(donor.metric, abs=1e-5)


def test_the_mean_is_by_distance_from_the_end_and_keeps_the_first_token_apart():
    model, seen = tiny.model("gpt2"), []
    contexts = [(1, 2, 3), (4, 5, 6), (7, 8, 9, 10, 11)]
    projection = model.hf_model.transformer.h[2].attn.c_proj
    with projection.register_forward_pre_hook(lambda _, args: seen.append(args[0][0])), torch.no_grad():
        for context in contexts:
            model.hf_model(torch.tensor([context], device=model.device))
    with running(model) as runner:
        mean = mean_outputs(
            runner, [Example(row, context) for row, context in enumerate(contexts)], model.points(Kind.HEADS)
        )
    slots = [[x[:1] for x in seen], [x[-1:] for x in seen], [x[1:-1] for x in seen]]
    torch.testing.assert_close(
        mean.tables[2, Kind.HEADS].flatten(1), torch.stack([torch.cat(s).mean(0) for s in slots])
    )


def test_batching_and_order_change_no_number():
    model, examples, interventions = tiny.model("mistral"), tiny.examples(12), ablations_with(Resample())
    with running(model) as runner:
        assert len(Batches(runner, examples).cut()) == 1
        whole = sweep.measure(runner, examples, interventions)
    with running(model, memory=150_000) as runner:
        assert 2 < len(Batches(runner, examples).cut()) < 12
        parts = [sweep.measure(runner, examples[::-1], interventions[half::2]) for half in range(2)]
    for half, part in enumerate(parts):
        assert_same(part, sweep.Swept(*(x[half::2, ::-1] for x in astuple(whole))), tolerance=2e-5)


@pytest.mark.parametrize("memory", [None, 150_000])
def test_rounds_give_the_twins_numbers_however_they_follow_each_other(memory):
    model, examples, interventions = (
        tiny.model("llama"),
        tiny.examples(6, answers=0),
        ablations_with(Resample()),
    )
    with running(model, memory) as runner:
        rounds = sweep.Rounds(runner, examples, [ablate(model.heads, Resample())])
        parts = [slice(2, 3), slice(None, None, -1), slice(-1, None)]
        found = [rounds.measure(interventions[part]) for part in parts]
    expected = plain.measure(model, examples, interventions)
    for part, values in zip(parts, found, strict=True):
        assert_same(values, sweep.Swept(*(array[part] for array in astuple(expected))))


def test_a_batch_holds_each_prefix_once_and_no_padding():
    examples = [Example(0, (1, 2, 3)), Example(1, (1, 2, 4, 5, 6)), Example(2, (1, 2, 3)), Example(3, (2,))]
    batch = pack(examples, torch.device("cpu"))
    assert batch.tokens.tolist() == [1, 2, 3, 4, 5, 6, 2]
    assert batch.positions.tolist() == [0, 1, 2, 2, 3, 4, 0]
    assert batch.reads.tolist() == [2, 5, 2, 6]


def test_no_layer_is_computed_twice_for_the_same_edits():
    model, calls = lesion.wrap(tiny.network("gpt2"), word_tokenizer()), []
    for index, block in enumerate(model.hf_model.transformer.h):
        block.mlp.c_fc.register_forward_pre_hook(lambda _, args, i=index: calls.append((i, args[0].shape[1])))
    base, edit = ablate(parse_units("L3H0"), Zero()), ablate(parse_units("L1H0"), Zero())
    with running(model) as runner:
        sweep.measure(
            runner,
            [Example(0, (1, 2, 3)), Example(1, (1, 2, 4))],
            [Intervention(edit, base), Intervention(edit)],
        )
    intact, last = [(0, 4), (1, 4), (2, 4), (3, 2)], [(3, 2)]
    assert calls == intact + last + intact[1:] + last
