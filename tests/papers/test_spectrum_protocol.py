"""Each part of the spectrum protocol against an answer that is known, and then the whole."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lesion
from lesion.data.prompts import tasks
from lesion.data.prompts.prompt import Prompt
from lesion.papers import planted, spectrum
from lesion.papers.claims import Log
from lesion.papers.options import ReproduceOptions
from lesion.papers.run import Reproduction, reproduce
from lesion.papers.spectrum import ioi, replicas, saes, systems
from tests import tiny
from tests.dictionaries import samples


@pytest.fixture
def key_task(monkeypatch):
    """In place of IOI. Each key is the answer once, and the wrong answer once."""
    pairs = zip(planted.KEYS, np.roll(planted.KEYS, 1), strict=True)
    prompts = [Prompt(f"<s> w1 {key} ?", (f" {key}",), (f" {other}",)) for key, other in pairs]
    monkeypatch.setitem(tasks.TASKS, "ioi-coax", lambda *_: prompts)


def values(log):
    return log.table().groupby("quantity")["value"].mean()


@pytest.mark.usefixtures("key_task")
def test_ablating_a_basis_removes_the_share_of_the_answer_that_it_holds():
    """Layer 0 writes each key's answer along one of eight known coordinates."""
    model = lesion.wrap(planted.planted_model("L0H0", shape=(2, 4)), planted.word_tokenizer())
    stream = torch.stack(lesion.capture(model, task="ioi-coax", units="1.resid_pre")["1.resid_pre"])[:, 1:]
    axes = np.eye(stream.shape[-1])
    answer = axes[:, planted.ANSWER]
    bases = {"components": answer, "modes": answer[:, :4], "random": axes[:, planted.RELAY]}
    ioi._ablate(log := Log(), model, [stream, stream], {1: bases})
    found = values(log)[["components removed", "modes removed", "random removed", "modes over random"]]
    assert found.tolist() == pytest.approx([1, 0.5, 0, 0.5], abs=0.02)


def test_a_basis_explains_the_share_of_a_later_streams_variance_that_it_carries():
    first = torch.randn(400, 20, 2, generator=torch.Generator().manual_seed(0))
    later = [first * torch.tensor(variances).sqrt() for variances in ([3.0, 1.0], [1.0, 1.0], [5.0, 3.0])]
    ioi._predict(
        log := Log(), [first, *later], 0, {"components": np.eye(2)[:, :1], "modes": np.eye(2)[:, 1:]}
    )
    found = values(log)
    assert found["components of layer 0 explain layer 1"] == pytest.approx(3 / 4, abs=0.02)
    assert found["modes of layer 0 explain layer 3"] == pytest.approx(3 / 8, abs=0.02)
    assert found["lead shrinks"] == pytest.approx((3 / 4 - 1 / 4) / (5 / 8 - 3 / 8), rel=0.1)


def test_the_basis_of_the_leading_modes_is_closed_under_the_dynamics(monkeypatch):
    monkeypatch.setattr(ioi, "_DIRECTIONS", 3)  # A real mode, and a conjugate pair.
    matrix = systems.PlantedSystem().A
    eigenvalues, modes = np.linalg.eig(matrix)
    order = np.argsort(-np.abs(eigenvalues))
    fitted = SimpleNamespace(
        eigenvalues=eigenvalues[order], modes=modes[:, order], components=matrix, layer=0
    )
    basis = ioi._bases(fitted, 0)["modes"]
    inside = basis.T @ matrix @ basis
    np.testing.assert_allclose(basis @ inside, matrix @ basis, atol=1e-10)
    np.testing.assert_allclose(np.poly(inside), np.poly(systems.EIGENVALUES[:3]), atol=1e-10)


def test_the_planted_systems_converge_as_theory_says():
    systems.measure(run := Reproduction(ReproduceOptions("spectrum"), None))
    found = values(run.log)
    assert found["synthetic apart exponent"] == pytest.approx(-1 / 2, abs=0.08)
    # The eigenvalues of a 2 × 2 Jordan block move by the square root of the matrix's error.
    assert found["synthetic defective exponent"] == pytest.approx(-1 / 4, abs=0.08)
    # Least squares reaches the Cramér-Rao bound under Gaussian noise.
    assert found["synthetic error over bound"] == pytest.approx(1, abs=0.25)
    assert found["synthetic error over theorem"] < 1


@pytest.mark.parametrize("control", ["raw", "residual"])
def test_the_bound_on_the_matrix_holds_and_is_not_far_off(control):
    system = systems.PlantedSystem(np.diag(np.linspace(0, 1, 24)), skew=0)
    system.K *= 0
    ratios = []
    for seed in range(20):
        fit = system.sample(seed, 4000).fit()
        ratios.append(np.linalg.norm(fit.transition(control) - system.A, 2) / fit.error_bound(control, 4000))
    assert 0.3 < min(ratios) < max(ratios) < 1


@pytest.mark.usefixtures("key_task")
def test_the_protocol_measures_every_claim_that_names_no_other_model(monkeypatch):
    model = lesion.wrap(tiny.network("gpt2", hidden_size=16, n_positions=16), planted.word_tokenizer())
    for module, name, value in (
        (spectrum, "fit_spectrum", partial(lesion.fit_spectrum, size=8)),
        (spectrum, "_WINDOWS", 32),
        (saes, "fit_spectrum", partial(lesion.fit_spectrum, size=8)),
        (saes, "train_dictionary", partial(lesion.train_dictionary, eval_windows=2)),
        (saes, "_LAYER", 1),
        (saes, "_TOKENS", 256),
        (saes, "_WINDOWS", 16),
        (replicas, "_STEPS", 2),
        (replicas, "_WINDOWS", 16),
        (replicas, "_SIZE", 4),
        (systems, "_SAMPLES", 2),
    ):
        monkeypatch.setattr(module, name, value)

    result = reproduce(ReproduceOptions("spectrum", text=samples.HOME, progress=False), lambda _: model)
    claims, checks = result.tables["claims"], result.tables["checks"]
    missed = claims["quantity"][claims["measured"].isna()]
    assert missed.tolist() == [f"{name} exponent" for name in spectrum.LARGER]
    assert checks["measured"].notna().all()
    assert not claims["quantity"].str.startswith("synthetic").any()
    # Random weights must not bear the paper out.
    assert result.summary["claims"]["figure matches"] == 0
