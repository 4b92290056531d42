"""What a file leaves out is found from the activations. Each case hides it from a dictionary that fits."""

from dataclasses import replace
from functools import cache

import pytest
import torch

import lesion
from lesion.dictionaries import placing, sae_lens, sparsify
from lesion.dictionaries.files import open_dictionary
from lesion.dictionaries.site_values import read_site
from lesion.engine.forward.runner import running
from lesion.sites import parse_site
from tests import tiny
from tests.dictionaries import samples

WINDOWS = [
    tuple(row) for row in torch.randint(3, 15, (16, 16), generator=torch.Generator().manual_seed(0)).tolist()
]
SIZES = {"length": 16, "eval_windows": 4, "progress": False}


@cache
def trained(site, activation="topk"):
    options = {"site": site, "activation": activation, "tokens": 1500, "epochs": 30}
    result = lesion.train_dictionary(tiny.model("gpt2"), samples.HOME, **options, **SIZES)
    return open_dictionary(result).dictionary


def foreign(library, dictionary, folder, change=(), without=()):
    """As its library would have saved it, with nothing of lesion's."""
    library.write(dictionary, folder)
    samples.edit_config(folder, dict(change), ["lesion", *without])
    return folder


def placed(folder, site=None):
    with running(tiny.model("gpt2")) as runner:
        opened = placing.settle_site(runner, open_dictionary(folder, site), WINDOWS)
        pair = read_site(runner, opened.site, WINDOWS)
        return placing.place(runner, opened, WINDOWS, pair), pair


def hook(name):
    return {"metadata": {"hook_name": name}}


@pytest.mark.parametrize("folded", [False, True])
def test_a_scale_that_the_file_lacks_is_estimated(folded, tmp_path):
    own = trained("2.resid_pre", "relu")
    expected, (inputs, _) = placed(samples.saved(own, tmp_path / "own"))
    factor = 32**0.5 / float(inputs.norm(dim=1).mean())
    change = hook("blocks.2.hook_resid_pre") | {"normalize_activations": "expected_average_only_in"}
    found, _ = placed(foreign(sae_lens, own if folded else own.scaled(1 / factor), tmp_path / "file", change))
    assert found.fvu == pytest.approx(expected.fvu, rel=1e-3)
    assert expected.fvu < 0.3
    assert found.scale == (None if folded else pytest.approx(factor))
    assert len(found.warnings) == (not folded)
    torch.testing.assert_close(found.dictionary.features(inputs), own.features(inputs), atol=1e-3, rtol=1e-3)
    again, _ = placed(samples.saved(found.dictionary, tmp_path / "again"))
    assert (again.scale, again.fvu) == (None, pytest.approx(found.fvu, rel=1e-3))


def test_a_scale_is_tried_where_the_file_does_not_mention_one_and_nothing_fires(tmp_path):
    own = trained("2.resid_pre", "relu")
    expected, (inputs, _) = placed(samples.saved(own, tmp_path / "own"))
    unit = own.scaled(float(inputs.norm(dim=1).mean()) / 32**0.5)
    opened = open_dictionary(foreign(sae_lens, unit, tmp_path / "file", hook("blocks.2.hook_resid_pre")))
    with running(tiny.model("gpt2")) as runner:
        found = placing.place(runner, opened, WINDOWS, (inputs / 100, inputs / 100))
    assert found.fvu == pytest.approx(expected.fvu, rel=1e-3)


def test_scaling_by_token_is_found_where_the_file_does_not_say_so(tmp_path):
    # Its codes are cut off above √32, so it is exact only on tokens of at most that norm.
    whole = samples.identity("2.resid_pre")
    capped = replace(
        whole,
        encoder=whole.encoder.repeat(2, 1),
        encoder_bias=torch.tensor([0, -(32**0.5)]).repeat_interleave(64),
        decoder=torch.cat([whole.decoder, -100 * whole.decoder]),
    )
    inputs = (
        torch.randn(64, 32, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, 2, 64)[:, None]
    )
    opened = open_dictionary(foreign(sae_lens, capped, tmp_path, hook("blocks.2.hook_resid_pre")))
    with running(tiny.model("llama")) as runner:
        found = placing.place(runner, opened, WINDOWS, (inputs, inputs))
    assert found.dictionary.normalisation == "constant_norm_rescale"
    assert found.fvu < 1e-6


@pytest.mark.parametrize("site", ["2.mlp_in", "2.mlp_normalized"])
def test_the_normalized_hook_is_read_on_the_side_of_the_gain_that_fits(site, tmp_path):
    folder = foreign(sae_lens, trained(site), tmp_path, hook("blocks.2.ln2.hook_normalized"))
    assert str(placed(folder)[0].site) == site
    assert [open_dictionary(folder, own).site for own in ("2.mlp_in", site)] == [
        parse_site(own) for own in ("2.mlp_in", site)
    ]


@pytest.mark.parametrize(("site", "skip"), [("2.mlp_in", False), ("2.mlp_in", True), ("2.mlp_out", False)])
def test_an_early_sparsify_file_is_an_sae_or_a_transcoder_as_it_was_trained(site, skip, tmp_path):
    own = replace(trained(site), skip=torch.zeros(32, 32) if skip else None)
    expected, _ = placed(samples.saved(own, tmp_path / "own"))
    # Early transcoders took the decoder's bias from their input, as SAEs do.
    early = replace(own, transcoder=False)
    folder = foreign(sparsify, early, tmp_path / "layers.2.mlp", without=["transcode"])
    found, _ = placed(folder)
    assert (str(found.site), found.fvu) == (site, pytest.approx(expected.fvu, rel=1e-3))


def test_every_method_takes_the_site_that_was_found(tmp_path):
    folder = foreign(sae_lens, trained("2.mlp_in"), tmp_path, hook("blocks.2.ln2.hook_normalized"))
    model, text = tiny.model("gpt2"), samples.HOME
    for result in (
        lesion.adapt_dictionary(model, folder, samples.AWAY, reference=text, diagnose_only=True, **SIZES),
        lesion.train_dictionary(model, text, init=folder, tokens=100, epochs=1, **SIZES),
        lesion.sweep(
            model, [own[:40] for own in text[:8]], units="features", dictionary=folder, progress=False
        ),
    ):
        assert result.summary["dictionary"]["site"] == "2.mlp_in"


def test_signed_codes_are_measured_as_their_unsigned_twins_are(tmp_path):
    whole = samples.identity("2.resid_pre")
    signed = replace(whole, encoder=torch.eye(32), encoder_bias=torch.zeros(32), decoder=torch.eye(32))
    options = {"reference": samples.HOME, "method": "ridge", "tokens": 200} | SIZES
    # The 8 largest of a coordinate and its negative are the 8 largest coordinates by size.
    found, expected = (
        lesion.adapt_dictionary(
            tiny.model("gpt2"), samples.saved(own, tmp_path / own.activation), samples.AWAY, **options
        ).summary["diagnosis"]
        for own in (replace(signed, activation="abstopk", k=8), replace(whole, activation="topk", k=8))
    )
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)
