"""SAE codes as observables, and the invariance penalty."""

from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import lesion
from lesion.dictionaries.dictionary import Dictionary
from lesion.dictionaries.invariance import Invariance
from lesion.dictionaries.training import Recipe, Trainer
from tests import tiny
from tests.dictionaries.samples import no_report
from tests.spectra import TEXT, fit, steps

CPU = torch.device("cpu")


def train(**options):
    small = {"site": "2.resid_pre", "features": 48, "k": 8, "tokens": 2000, "length": 16, "epochs": 25}
    return lesion.train_dictionary(tiny.model("gpt2"), TEXT, progress=False, **(small | options))


@pytest.fixture(scope="module")
def sae():
    return train()


@pytest.mark.parametrize("select", ["variance", "firing-rate"])
@no_report()
def test_the_observables_are_the_chosen_codes_also_after_saving(sae, select, tmp_path):
    model, folder = tiny.model("gpt2"), sae.save(tmp_path / "sae")
    result = lesion.load_result(fit(model, dictionary=folder, select=select).save(tmp_path / "spectrum"))
    weights = {
        name: own.numpy() for name, own in load_file(folder / "dictionary/sae_weights.safetensors").items()
    }

    def encode(values):
        before = (values - weights["b_dec"]) @ weights["W_enc"] + weights["b_enc"]
        return before.clip(0) * (before >= np.sort(before)[:, -8, None])

    (x, u, after), chosen = steps(model, 2), result.arrays["2.codes.features"]
    scores = encode(x).var(0) if select == "variance" else (encode(x) > 0).mean(0)
    assert scores[chosen].mean() > np.quantile(scores, 0.75)
    inputs = np.c_[encode(x)[:, chosen], u, np.ones(len(u))]
    expected = np.linalg.eigvals(np.linalg.lstsq(inputs, encode(after)[:, chosen], rcond=1e-6)[0][:8])
    system = lesion.Koopman(result)
    assert np.sort_complex(system.eigenvalues) == pytest.approx(np.sort_complex(expected), abs=1e-3)
    assert np.cov(system.lift(x).T, ddof=0) == pytest.approx(np.eye(8), abs=1e-3)


@pytest.mark.parametrize("activation", ["topk", "relu"])
def test_the_penalty_lowers_the_residual_that_the_spectrum_measures(activation):
    plain, penalised = (
        fit(
            tiny.model("gpt2"),
            dictionary=train(activation=activation, invariance=weight),
            size=48,
            windows=160,
        )
        for weight in (0, 3)
    )
    assert penalised.tables["layers"]["residual_high"][0] < plain.tables["layers"]["residual_low"][0]


def test_the_penalty_is_the_share_of_the_next_code_that_no_linear_map_predicts():
    rng = np.random.default_rng(0)
    x, u, noise = rng.normal(size=(3, 2048, 4)).astype(np.float32)
    # Codes that are the inputs themselves, shifted so that the ReLU passes them.
    own = Dictionary(torch.eye(4), torch.full((4,), 12.0), torch.eye(4), torch.zeros(4))
    penalty = Invariance(x, np.c_[u, x[:, ::-1] + u + noise], 4, CPU)
    penalty.refit(own, 0, 0)
    controls, outputs = penalty.rows(np.arange(2048))
    carried = own.encode(torch.from_numpy(x)) @ penalty.transition
    assert float(penalty.loss(carried, controls, own.encode(outputs))) == pytest.approx(1 / 3, abs=0.02)


def test_training_with_the_penalty_resumes_exactly():
    x, later = (np.random.default_rng(width).normal(size=(256, width)).astype(np.float32) for width in (4, 8))
    whole, resumed = (
        Trainer(Recipe(8, k=2, invariance=1), x, x, CPU, None, Invariance(x, later, 8, CPU)) for _ in "ab"
    )
    whole.advance()
    resumed.restore(whole.state())
    for trainer in (whole, resumed):
        trainer.advance()
    assert whole.dictionary.digest() == resumed.dictionary.digest()


def test_what_does_not_fit_is_refused(sae):
    spectrum = partial(fit, tiny.model("gpt2"))
    unrelated = lesion.wrap(tiny.network("gpt2", num_hidden_layers=3), tiny.model("gpt2").tokenizer)
    for call, message in (
        (lambda: spectrum(dictionary=sae, layers=3), "does not suit layer 3"),
        (lambda: spectrum(dictionary=sae, compare=unrelated), "cannot share an SAE"),
        (lambda: spectrum(dictionary=train(site="2.mlp_out", epochs=1)), "needs one for resid_pre"),
        (lambda: spectrum(select="variance"), "are for an SAE"),
        (lambda: train(invariance=-1), "--invariance cannot be -1"),
        (lambda: train(invariance=1, site="3.resid_post"), "needs a layer's input"),
        (lambda: train(invariance=1, features=20_000), "at most 16,384"),
    ):
        with pytest.raises(lesion.LesionError, match=message):
            call()
