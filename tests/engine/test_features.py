"""A dictionary's features as units, against hooks that know nothing of the engine."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch

from lesion.data.tokens.examples import Example
from lesion.dictionaries.placing import Placed, with_features
from lesion.dictionaries.site_values import obstacle, read_site, width_of
from lesion.engine.forward.edits import CLEAN, INTACT, Affine, Intervention, Resample, Zero, ablate
from lesion.engine.forward.mask import every
from lesion.engine.forward.runner import running
from lesion.engine.measure import attribution, gradients, screen, sweep
from lesion.engine.measure.means import mean_outputs
from lesion.engine.reference import plain
from lesion.sites import parse_site
from lesion.units import Kind, Target, parse_target
from tests import tiny
from tests.dictionaries import samples

SITES = ["0.resid_pre", "2.resid_pre", "1.heads", "1.attn_out", "2.resid_mid", "3.neurons", "3.mlp_out"]
SITES += ["3.resid_post", "1.mlp_in", "3.mlp_normalized", "2.mlp_resid"]


def attached(family, site, **changes):
    model = tiny.model(family)
    own = samples.random(site, width_of(model, parse_site(site)), 16, **changes)
    return with_features(model, Placed(own.to(model.device), own.site, 0)), own


def features(model, indices, at=None):
    return [model.placed(Target(0, Kind.FEATURES, index, at)) for index in indices]


@pytest.mark.parametrize("site", ["2.resid_post", "2.mlp_in", "2.mlp_normalized"])
@pytest.mark.parametrize("centred", [False, True])
def test_removing_features_equals_a_hook_that_keeps_the_error(site, centred):
    model, own = attached("gpt2", site, centred=centred)
    network = tiny.network("gpt2")
    block, tokens, seen = network.transformer.h[2], tuple(range(3, 12)), {}

    def hook(module, args, output):
        y = output[0]
        x = {"2.resid_post": y - centred * y.mean(1, keepdim=True), "2.mlp_in": args[0][0]}.get(site)
        x = torch.nn.functional.layer_norm(seen["stream"], [32]) if x is None else x
        codes = (x @ own.encoder.T + own.encoder_bias).relu()
        error = y - (codes @ own.decoder + own.bias)
        codes[1:, :6] = 0
        return (codes @ own.decoder + own.bias + error)[None]

    with ExitStack() as stack, torch.no_grad():
        intact = network(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)[5]
        stack.enter_context(block.ln_2.register_forward_pre_hook(lambda _, a: seen.update(stream=a[0][0])))
        stack.enter_context((block.mlp if own.transcoder else block).register_forward_hook(hook))
        expected = network(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)[5]
    with running(model) as runner:
        found = sweep.measure(
            runner, [Example(0, tokens, ((5,),))], [Intervention(ablate(features(model, range(6)), Zero()))]
        )
    assert found.metric[0, 0] == pytest.approx(float(expected), abs=1e-5)
    assert abs(expected - intact) > 1e-3


@pytest.mark.parametrize("turn", range(len(tiny.FAMILIES)))
def test_the_fast_path_equals_the_plain_one(turn):
    family, site = list(tiny.FAMILIES)[turn], SITES[turn % len(SITES)]
    family = "llama" if obstacle(tiny.model(family), parse_site(site)) else family
    (model, _), examples = attached(family, site), tiny.examples(2, turn, answers=1)
    heads = ablate([parse_target(f"L{site[0]}H1"), parse_target("L0H2")], Zero())
    with running(model) as runner:
        mean = mean_outputs(runner, examples, model.points(Kind.FEATURES))
        edit_sets = [ablate(features(model, range(8)), own) for own in (Zero(), mean, Resample())]
        edit_sets += [ablate(features(model, range(8), ("part", -1)), Affine(3)), heads, heads | edit_sets[0]]
        interventions = [
            Intervention(edits) for edits in (*edit_sets, heads | ablate(features(model, range(8)), CLEAN))
        ]
        found = sweep.measure(runner, examples, interventions)
    np.testing.assert_allclose(found.metric, plain.measure(model, examples, interventions).metric, 1e-4, 1e-4)
    assert found.energy[0].max() > 1e-8


@pytest.mark.parametrize("site", SITES)
def test_gradients_equal_finite_differences(site):
    (model, _), examples, step = attached("llama", site), tiny.examples(3, 1, answers=1), 0.02
    with running(model) as runner:
        nudged = [
            Intervention(ablate(features(model, [i]), Affine(1 + own)))
            for i in range(16)
            for own in (-step, step)
        ]
        values = sweep.measure(runner, examples, nudged).metric
        gated = gradients.estimate_slopes(runner, examples, every(model, Kind.FEATURES, Zero()))
        points = model.points(Kind.FEATURES)
        (screened,) = screen.estimate_effects(runner, examples, points, [None], [None], Zero(), seed=0)
    expected = (values[::2] - values[1::2]) / (2 * step)
    np.testing.assert_allclose(gated, expected, 0.02, 2e-3)
    np.testing.assert_allclose(screened[0, 0].sum(1), expected.sum(1), 0.02, 2e-3)
    assert np.abs(gated).max() > 1e-3


@pytest.mark.parametrize("site", ["1.resid_post", "2.heads", "2.neurons"])
def test_direct_attribution_is_the_share_of_what_the_site_writes(site):
    """With an identity for a dictionary, the features of a head or an MLP must add up to it."""
    width = width_of(tiny.model("llama"), parse_site(site))
    own = samples.identity(site, width)
    model, examples = (
        with_features(tiny.model("llama"), Placed(own.to(tiny.DEVICE), own.site, 0)),
        [Example(0, (3, 4, 5), ((6,),))],
    )
    wholes = {
        "2.heads": [unit for unit in model.units(Kind.HEADS) if unit.layer == 2],
        "2.neurons": [parse_target("L2MLP")],
    }
    earlier = [unit for kind in (Kind.HEADS, Kind.MLP_OUT) for unit in model.units(kind) if unit.layer < 2]
    with running(model) as runner:
        parts, whole = (
            attribution.attribute_units(runner, examples, units, INTACT).sum()
            for units in (model.units(Kind.FEATURES), wholes.get(site, [*earlier, Target(0, Kind.RESID_PRE)]))
        )
    assert parts == pytest.approx(whole, abs=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_transcoder_reads_the_mlps_own_input(family):
    model, windows, seen = tiny.model(family), [(3, 4, 5, 6), (7, 8, 9, 10)], []
    layer = model.anatomy.layers[2]
    entry = (
        layer.block.get_submodule(name)
        if (name := {"opt": "fc1", "bloom": "mlp", "mpt": "ffn"}.get(family))
        else layer.mlp
    )
    with (
        entry.register_forward_pre_hook(lambda _, args: seen.append(args[0].view(2, 4, -1))),
        torch.no_grad(),
    ):
        model.hf_model(torch.tensor(windows, device=model.device))
    with running(model) as runner:
        inputs, _ = read_site(runner, parse_site("2.mlp_in"), windows)
        if not family.startswith("olmo"):
            bare, _ = read_site(runner, parse_site("2.mlp_normalized"), windows)
            gain, bias = (
                layer.mlp_norm.weight + family.startswith("gemma"),
                0 if getattr(layer.mlp_norm, "bias", None) is None else layer.mlp_norm.bias,
            )
            torch.testing.assert_close((bare.to(gain) * gain + bias).cpu(), inputs, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(inputs, seen[0][:, 1:].flatten(0, 1).cpu(), atol=1e-4, rtol=1e-4)
