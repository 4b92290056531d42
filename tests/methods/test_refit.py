"""The closed forms, against numerical minimisers and planted answers."""

import numpy as np
import pytest
import torch
from scipy import sparse, stats

from lesion.dictionaries.codes import Decoder, Encoded
from lesion.methods.adaptation import geometry
from lesion.methods.adaptation.refit import BIAS, Refitter, Setting

WIDTH, RANK = 10, 3


def problem(tokens, features, directions=None, noise=0.3, direct=10_000):
    rng = np.random.default_rng(tokens)
    codes = (rng.exponential(size=(tokens, features)) * (rng.random((tokens, features)) < 0.2)).astype("f")
    codes[:, 0] = 0
    original = Decoder(rng.normal(size=(features, WIDTH)).astype("f"), rng.normal(size=WIDTH).astype("f"))
    directions = rng.normal(size=(features, WIDTH)) if directions is None else directions
    targets = (codes @ directions + 5 + noise * rng.normal(size=(tokens, WIDTH))).astype("f")
    whole = Encoded(sparse.csr_array(codes), targets, np.ones((tokens, 1), "f"), np.zeros((tokens, 1), "f"))
    return Refitter(original, [whole[:7], whole[7:]], direct), codes, targets


@pytest.mark.parametrize(("tokens", "features", "direct"), [(20, 40, 100), (60, 25, 100), (60, 40, 0)])
@pytest.mark.parametrize(
    "setting", [Setting("gae", RANK, 0.2, 0.1), Setting("gae", RANK, 3, 20), Setting("ridge", 0, 2)]
)
def test_the_closed_form_minimises_the_objective(tokens, features, direct, setting):
    refitter, *arrays = problem(tokens, features, direct=direct)
    codes, targets, prior = (torch.tensor(x).double() for x in (*arrays, refitter.original.directions))
    outside = torch.eye(WIDTH).double()
    if setting.rank:  # The paper's step 1, in its own layout.
        w = prior.T
        u, v = torch.linalg.svd(targets - targets.mean(0)).Vh[:RANK].T, torch.linalg.svd(w).U[:, :RANK]
        left, _, right = torch.linalg.svd(u.T @ v)
        turned = torch.nn.functional.normalize(u @ left @ right @ v.T @ w, dim=0) * w.norm(dim=0)
        prior, outside = torch.lerp(turned, w, 0.05).T, outside - u @ u.T
    decoder, bias = (
        torch.zeros(prior.shape).double().requires_grad_(),
        torch.zeros(WIDTH).double().requires_grad_(),
    )
    optimiser = torch.optim.LBFGS(
        [decoder, bias], max_iter=2000, history_size=10, tolerance_change=1e-13, line_search_fn="strong_wolfe"
    )

    def objective():
        optimiser.zero_grad()
        loss = (targets - codes @ decoder - bias).square().sum() + setting.penalty * (
            decoder - prior
        ).square().sum()
        (loss := loss + setting.geometry_penalty * (decoder @ outside).square().sum()).backward()
        return loss

    optimiser.step(objective)
    found, tolerance = refitter.fit(setting), 1e-4 if direct else 1e-2
    np.testing.assert_allclose(found.directions, decoder.detach(), atol=tolerance)
    np.testing.assert_allclose(found.bias, bias.detach(), atol=tolerance)
    assert refitter.regression.converged


def test_a_new_bias_is_the_mean_error():
    refitter, codes, targets = problem(30, 20)
    found = refitter.fit(BIAS)
    assert found.directions is refitter.original.directions
    np.testing.assert_allclose(found.bias, (targets - codes @ found.directions).mean(0), atol=1e-5)


def test_the_rotation_all_but_closes_the_gap_and_leaves_a_decoder_that_has_none():
    refitter, _, targets = problem(60, 40)
    old, new = refitter.original.directions, refitter.fit(Setting("rotation", RANK)).directions
    active, own = geometry.active_axes(targets), geometry.decoder_axes(old)
    projectors = [axes[:, :RANK] @ axes[:, :RANK].T for axes in (own, active)]
    assert geometry.gap(own, active, RANK) == pytest.approx(np.linalg.norm(np.subtract(*projectors)))
    assert geometry.gap(own, active, RANK) > 1
    assert geometry.gap(geometry.decoder_axes(new), active, RANK) < 0.1
    inside = (old @ projectors[1]).astype("f")
    turned = active[:, :RANK] @ stats.ortho_group.rvs(RANK, random_state=0)
    np.testing.assert_allclose(geometry.rotated(inside, turned, active[:, :RANK]), inside, atol=1e-5)


def test_gae_recovers_a_planted_subspace():
    planted = stats.ortho_group.rvs(WIDTH, random_state=1)
    directions = np.random.default_rng(0).normal(size=(40, RANK)) @ planted[:, :RANK].T
    refitter, _, _ = problem(2000, 40, directions, noise=0.05)
    found = refitter.fit(Setting("gae", RANK, 0.2, 0.1)).directions  # Feature 0 never fires.
    assert geometry.gap(geometry.decoder_axes(refitter.original.directions), planted, RANK) > 1
    assert geometry.gap(geometry.decoder_axes(found[1:]), planted, RANK) < 0.01
    np.testing.assert_allclose(found[1:], directions[1:], atol=0.02)


def test_the_chance_level_is_that_of_random_subspaces():
    gaps = [
        geometry.gap(np.eye(WIDTH), own, RANK) for own in stats.ortho_group.rvs(WIDTH, 2000, random_state=0)
    ]
    assert np.sqrt(np.mean(np.square(gaps))) == pytest.approx(geometry.chance_gap(RANK, WIDTH), rel=0.01)
