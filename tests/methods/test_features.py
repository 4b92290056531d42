"""A dictionary's features in `sweep` and `backups`."""

import numpy as np
import pytest

import lesion
from lesion.papers.planted import HEAD, key_prompts
from tests import tiny
from tests.dictionaries import samples

QUIET = {"progress": False}


@pytest.fixture(scope="module")
def heads(planted, tmp_path_factory):
    """Its features are the coordinates of the heads of layer 4, where the waking backup is."""
    return samples.saved(
        samples.identity("4.heads", planted.n_heads * HEAD), tmp_path_factory.mktemp("heads")
    )


@pytest.mark.parametrize("ablation", ["zero", "mean", "resample"])
def test_a_feature_that_is_a_neuron_has_the_neurons_effect(ablation, tmp_path):
    model, prompts = (
        lesion.wrap(tiny.network("gpt2", activation_function="relu"), tiny.word_tokenizer()),
        key_prompts(6),
    )
    options = {"ablation": ablation, "at": "-2+-1", "exact": True} | QUIET
    folder = samples.saved(samples.identity("2.neurons", 128), tmp_path)
    features = lesion.sweep(model, prompts, units="features", dictionary=folder, **options).tables["scores"]
    neurons = lesion.sweep(model, prompts, units="neurons", layers=2, **options).tables["scores"]
    assert features["number"].max() < 128  # The others never fire.
    expected = neurons.set_index("number")["effect"][features["number"]]
    np.testing.assert_allclose(features["effect"], expected, atol=1e-5)
    assert features["unit"][0] == f"F{neurons['number'][0]}@-2+-1"


def test_the_screen_finds_the_exact_leaders(tmp_path):
    folder = samples.saved(samples.random("2.mlp_in", features=300), tmp_path / "in")
    screened, exact = (
        lesion.sweep(
            tiny.model("llama"), key_prompts(4), units="features", dictionary=folder, exact=exact, **QUIET
        )
        for exact in (False, True)
    )
    assert screened.summary["n_exact"] < 100 < exact.summary["n_exact"]
    assert screened.summary["top"] == exact.summary["top"]
    assert "unexplained" in " ".join(screened.warnings)
    assert "the transcoder at 2.mlp_in" in screened.to_html()


def test_the_features_of_a_planted_backup_lead(planted, heads):
    options = {"units": "features", "dictionary": heads, "compare": True, "text": samples.HOME} | QUIET
    result = lesion.find_backups(planted, key_prompts(48), primary="L2H0", **options)
    leaders = result.tables["scores"]["unit"].head(6).str[1:].astype(int)
    assert set(leaders % (planted.n_heads * HEAD) // HEAD) == {1}
    assert "Backup features" in result.to_html()


def test_features_can_be_the_primaries(planted, tmp_path):
    width = planted.n_heads * HEAD
    folder = samples.saved(samples.identity("2.heads", width), tmp_path)
    primary = [f"F{sign + column}" for sign in (0, width) for column in range(HEAD)]
    result = lesion.find_backups(
        planted, key_prompts(24), primary=primary, dictionary=folder, text=samples.HOME, **QUIET
    )
    assert set(result.summary["backups"]) == {"L4H1", "L0H3"}


def test_bad_requests(planted, heads):
    for function, options, message in (
        (lesion.sweep, {"units": "features"}, "needs --dictionary"),
        (lesion.sweep, {"dictionary": heads}, "needs --units features"),
        (lesion.sweep, {"units": "features", "dictionary": heads, "layers": 4}, "leave out --layers"),
        (lesion.find_backups, {"primary": "F3"}, "Give it with --dictionary"),
        (lesion.find_backups, {"dictionary": heads}, "need --units features"),
        (lesion.find_backups, {"primary": "F999", "dictionary": heads}, "has features 0 to 191"),
    ):
        with pytest.raises(lesion.LesionError, match=message):
            function(planted, key_prompts(4), **options)
