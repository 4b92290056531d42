"""What a sweep measures exactly when it screens."""

import numpy as np
import pytest
import torch

import lesion
from lesion.methods.sweep.effects import Effects
from lesion.papers.planted import FILLER, WORDS
from lesion.stats.moments import Moments
from tests import tiny


def test_each_cut_of_a_route_to_the_first_token_equals_masking_it_in_the_plain_model():
    model, words = tiny.model("llama"), FILLER[:13]
    rows = [{"prompt": " ".join(words), "answer": "k1", "wrong_answer": "k2"}]
    result = lesion.sweep(model, rows, units="routes", progress=False)
    scores = result.tables["scores"].set_index("unit")
    ids = torch.tensor([[WORDS.index(word) for word in words]])

    @torch.no_grad()
    def difference(layer, query=None):
        mask = torch.full((1, 1, 13, 13), -torch.inf).triu(1)
        if query:
            mask[..., query, 0] = -torch.inf
        with model.hf_model.model.layers[layer].self_attn.register_forward_pre_hook(
            lambda _, args, named: (args, named | {"attention_mask": mask}), with_kwargs=True
        ):
            logits = model.hf_model(ids).logits[0, -1]
        return float(logits[WORDS.index("k1")] - logits[WORDS.index("k2")])

    for layer in range(4):
        expected = [difference(layer, query) - difference(layer) for query in range(1, 13)]
        found = scores["effect"][[f"{layer}.route@{query}:0" for query in range(1, 13)]]
        np.testing.assert_allclose(found, expected, atol=2e-5)
    # In each layer, the 13 routes to the first token, and the second token's other one.
    assert result.summary["screen"]["n_unscreened"] == 4 * 14


@pytest.mark.parametrize("good", [True, False])
def test_the_search_widens_only_while_the_screen_misses_leaders(good):
    rng = np.random.default_rng(0)
    truth = rng.lognormal(size=1000)
    # The poor screen is a hundred times too small, and has the leaders at ranks 1, 4, 7 and so on.
    order = np.argsort(-truth)
    listed = np.concatenate([np.stack([order[:20], order[20:40], order[40:60]], 1).ravel(), order[60:]])
    estimates = truth.copy()
    if not good:
        estimates[listed] = truth[order] / 100
    effects = Effects(1000, lambda units: truth[units, None], 0)
    effects.screen(Moments(1000).add(estimates[:, None]), [], 0)
    assert effects.order()[:20].tolist() == order[:20].tolist()
    assert effects.exact.sum() == 32 if good else effects.exact.sum() < 500
