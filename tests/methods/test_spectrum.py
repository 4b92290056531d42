import numpy as np
import pandas as pd
import pytest
import torch

import lesion
from lesion.methods.spectrum import moments
from lesion.papers.planted import word_tokenizer
from lesion.stats.koopman.matching import matched
from tests import tiny
from tests.spectra import TEXT, fit, steps


def copy(change=lambda network: None, family="gpt2", **sizes):
    network = tiny.network(family, **sizes)
    with torch.no_grad():
        change(network)
    return lesion.wrap(network, word_tokenizer())


def regress(targets, *inputs):
    """[targets, 1 + inputs] by NumPy's least squares."""
    return np.linalg.lstsq(np.column_stack([np.ones(len(targets)), *inputs]), targets, rcond=1e-6)[0].T


@pytest.fixture(scope="module")
def model():
    return tiny.model("gpt2")


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_fit_is_least_squares_on_a_plain_forward_pass(family):
    model = tiny.model(family)
    result = fit(model, layers=3)
    system, (x, u, after) = lesion.Koopman(result), steps(model, 3)
    lifted = system.lift(x)
    assert (lifted.mean(0), np.cov(lifted.T, ddof=0)) == (
        pytest.approx(0, abs=1e-4),
        pytest.approx(np.eye(8), abs=1e-4),
    )
    expected = regress(system.lift(after), lifted, u)
    assert pytest.approx(expected[:, 1:9], abs=1e-4) == system.A
    # Along directions that attention barely writes, B is set by float32 rounding, so compare its effects.
    inputs = np.c_[np.ones(len(u)), lifted, u].T
    assert np.c_[system.offset, system.A, system.B] @ inputs == pytest.approx(expected @ inputs, abs=1e-4)
    assert np.c_[system.mean, system.C] == pytest.approx(regress(x, lifted), abs=1e-3)
    table = result.tables["eigenvalues"]
    assert list(table.columns[:4]) == ["layer", "real", "imag", "error"]
    assert (
        matched(np.array(table["real"] + 1j * table["imag"]), np.linalg.eigvals(expected[:, 1:9])).max()
        < 1e-4
    )


def test_the_residual_control_is_the_fit_with_none(model):
    raw, residual = (lesion.Koopman(fit(model, layers=1, control=name)) for name in ("raw", "residual"))
    x, u, after = steps(model, 1)
    expected = regress(np.c_[residual.lift(after), u], residual.lift(x))[:, 1:]
    assert np.vstack([residual.A, residual.K]) == pytest.approx(expected, abs=1e-4)
    assert pytest.approx(expected[:8], abs=1e-4) == raw.A + raw.B @ raw.K


@pytest.mark.parametrize("estimator", ["least-squares", "median-of-means"])
def test_a_layer_planted_to_be_linear_gives_its_own_eigenvalues(estimator):
    """Its attention writes a constant, and its MLP is replaced by a known map of the stream."""
    matrix = torch.randn(32, 32, generator=torch.Generator().manual_seed(0)) / 8

    def plant(network):
        block = network.transformer.h[2]
        block.attn.c_proj.weight.zero_()
        block.ln_2, block.mlp.act = torch.nn.Identity(), torch.nn.Identity()
        block.mlp.c_proj.weight.copy_(torch.linalg.pinv(block.mlp.c_fc.weight) @ matrix)

    result = fit(copy(plant), layers=2, dictionary="random", size=40, estimator=estimator)
    assert matched(lesion.Koopman(result).eigenvalues, 1 + np.linalg.eigvals(matrix.numpy())).max() < 1e-4
    assert result.summary["residual"] < 0.01
    assert result.summary["n_resolved"] == 32
    assert any("as few as 32 of the 40 observables" in warning for warning in result.warnings)


def test_layers_together_or_in_separate_passes_agree(model, monkeypatch):
    together = fit(model)
    assert together.summary["layers"] == [1, 2, 3]
    monkeypatch.setattr(moments, "_MEMORY", 1)
    for name, table in fit(model).tables.items():
        pd.testing.assert_frame_equal(table, together.tables[name])


def test_it_says_when_text_is_short_or_eigenvalues_are_crowded(model):
    enough, short = fit(model, layers=2, windows=128), fit(model, layers=2, windows=16, size=16)
    assert enough.summary["exponent_low"] < enough.summary["exponent"] < 0
    assert not any("little text" in warning for warning in enough.warnings)
    assert short.summary["exponent"] is None
    assert all(words in short.to_html() for words in ("too little text", "too close to a neighbour"))


@pytest.mark.parametrize(
    ("change", "control"),
    [
        (lambda network: network.transformer.h[2].mlp.c_proj.weight.mul_(-1), "raw"),
        (lambda network: network.transformer.h[2].attn.c_proj.weight[:24].zero_(), "residual"),
    ],
    ids=["mlp", "heads"],
)
def test_a_changed_copy_differs_at_that_layer_and_not_before(model, change, control):
    result = fit(model, compare=copy(change), layers="0-2", windows=160)
    table = result.tables["comparison"]
    assert list(table.columns[:4]) == ["layer", "distance", "floor", "differs"]
    assert (table["differs"].tolist(), result.summary["comparison"]["differing_layers"]) == (
        [False, False, True],
        [2],
    )
    assert table[f"distance_{control}"][2] > table[f"floor_{control}"][2]
    assert table[["distance", "activation_distance"]][:2].to_numpy() == pytest.approx(0, abs=1e-9)
    shown = result.to_html() if control == "raw" else result.summary["finding"]
    assert "differs by more than sampling noise at layer 2" in shown
    assert result.summary["comparison"]["inheriting_layers"] == []


def test_an_unchanged_layer_is_not_blamed_for_its_input(model):
    other = copy(lambda network: network.transformer.h[0].mlp.c_proj.weight.mul_(-3))
    summary = fit(model, compare=other, layers=3, windows=160).summary
    assert summary["comparison"]["inheriting_layers"] == [3]
    assert "the cause may lie earlier" in summary["finding"]


def test_a_wider_models_needs_are_named(model):
    options = {"compare": copy(hidden_size=128), "layers": 1, "dictionary": "random", "size": 48}
    with pytest.raises(lesion.LesionError, match=r"32 and 48 independent observables.*--size 32"):
        fit(model, windows=64, **options)
    assert "too little text for" in " ".join(fit(model, windows=64, **options | {"size": 32}).warnings)
    with pytest.raises(lesion.LesionError, match="cannot be fitted"):
        fit(model, windows=24, **options)


def test_a_slightly_rounded_copy_does_not_differ(model, tmp_path):
    tiny.network("gpt2").half().save_pretrained(tmp_path)
    model.tokenizer.save_pretrained(tmp_path)
    result = fit(model, compare=tmp_path)
    assert (result.tables["comparison"]["activation_distance"] > 0).tolist() == [True] * 4
    assert result.summary["comparison"]["differing_layers"] == []


@pytest.mark.parametrize(
    ("other", "cause", "paired"),
    [
        (lambda: copy(family="llama", num_hidden_layers=2), "depth or width", [0, 0, 1]),
        (
            lambda: copy(lambda network: network.get_input_embeddings().weight.normal_(), "gpt_neox"),
            "embeddings",
            [0, 1, 3],
        ),
    ],
)
def test_unrelated_models_get_a_ranking_and_no_verdict(model, other, cause, paired, tmp_path):
    result = fit(model, None, compare=other(), layers="0,1,3")
    if cause == "embeddings":  # A ranking leaves gaps in the table, which saving and the report must take.
        result = lesion.load_result(result.save(tmp_path))
    table, found = result.tables["comparison"], result.summary["comparison"]
    assert cause in found["why_unrelated"]
    assert (found["differing_layers"], table["differs"].isna().all()) == (None, True)
    assert table["other_layer"].tolist() == paired
    assert table.set_index("layer")["ratio"][found["ranking"]].is_monotonic_decreasing
    assert (table[["redrawn_raw", "redrawn_residual"]] > 0).all(axis=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": 4}, "has layers 0 to 3"),
        ({"layers": []}, "The list is empty"),
        ({"size": 1}, "--size cannot be 1"),
        ({"control": "none"}, "--control cannot be 'none'"),
        ({"windows": 8}, "--windows cannot be 8"),
        ({"windows": 16, "length": 4}, "Give --windows 55 or more"),
        ({"text": TEXT[0].split()[:100]}, "needs at least 21"),
        ({"compare": 3}, "must come from lesion.load"),
    ],
)
def test_bad_input_is_refused(model, options, message):
    with pytest.raises(lesion.LesionError, match=message):
        fit(model, **options)


def test_text_that_never_varies_is_refused():
    with pytest.raises(lesion.LesionError, match="largely copies"):
        fit(tiny.model("llama"), ["w1 " * 2000])
    with pytest.raises(lesion.LesionError, match="the same for every token"):
        fit(copy(lambda network: network.get_input_embeddings().weight.fill_(1), "llama"), layers=0)


def test_activations_that_overflow_are_refused():
    model = copy()
    model.hf_model.transformer.h[1].mlp.c_proj.weight.data[:] = 3e38
    with pytest.raises(lesion.LesionError, match="at layer 1 are not finite"):
        fit(model)
