from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants

import lesion
from lesion.dictionaries import activations, workspace
from lesion.dictionaries.files import open_dictionary, read_dictionary
from lesion.dictionaries.training import Recipe, Trainer, _Largest
from tests import tiny
from tests.dictionaries.samples import AWAY, HOME


def train(text=HOME, **options):
    options = {"site": "2.resid_pre", "tokens": 2000, "epochs": 12, "length": 16, "progress": False} | options
    return lesion.train_dictionary(tiny.model("gpt2"), text, **options)


def finished(recipe, inputs, targets):
    trainer = Trainer(recipe, inputs, targets, torch.device("cpu"))
    while trainer.step < trainer.steps:
        trainer.advance()
    return trainer.dictionary


def planted(n=4000):
    """Three of 24 directions on each token, in a space of 32 and far from the origin."""
    rng = np.random.default_rng(0)
    directions = np.linalg.qr(rng.normal(size=(2, 32, 24)))[0].mT
    codes = 10 * (1 + rng.random((n, 24))) * (rng.random((n, 24)).argsort(1) < 3)
    return torch.tensor(directions).float(), *(codes @ directions + 30).astype("f")


@pytest.mark.parametrize(("activation", "transcoder"), [("topk", False), ("topk", True), ("relu", False)])
def test_planted_directions_are_recovered(activation, transcoder):
    directions, inputs, outputs = planted()
    own = finished(Recipe(48, activation, 3, epochs=25, batch=128), inputs, outputs if transcoder else inputs)
    cosines = (directions[int(transcoder)] @ torch.nn.functional.normalize(own.decoder).T).max(1).values
    assert cosines.median() > 0.95
    assert (own.features(torch.tensor(inputs)) > 0).sum(1).float().mean() == pytest.approx(3, rel=0.35)


def test_the_sparse_gradient_equals_autograds():
    weight, bias = torch.randn(20, 6, requires_grad=True), torch.randn(20, requires_grad=True)
    inputs, worth = torch.randn(9, 6), torch.randn(20)
    found = []
    for values, chosen in (_Largest.apply(weight, bias, inputs, 3), (inputs @ weight.T + bias).topk(3)):
        found.append(torch.autograd.grad((values.sin() * worth[chosen]).sum(), [weight, bias]))
    torch.testing.assert_close(*found)


def test_a_tilt_lowers_the_worst_errors():
    _, inputs, _ = planted()
    x = torch.tensor(inputs)
    plain, tilted = (finished(Recipe(12, k=2, epochs=8, tilt=tilt), inputs, inputs) for tilt in (0, 10))
    worst = [(own.reconstruct(x) - x).square().sum(1).quantile(0.99) for own in (plain, tilted)]
    assert worst[1] < worst[0]


@pytest.mark.parametrize("activation", ["topk", "relu"])
def test_an_interrupted_run_resumes_to_the_same_weights(activation, monkeypatch):
    monkeypatch.setattr(activations, "_PIECE", 600)
    monkeypatch.setattr(workspace, "_SAVE_SECONDS", 0)
    expected, calls = open_dictionary(train(activation=activation)).dictionary.digest(), []

    def stopping(function, at):
        def wrapper(*args):
            calls.append(function.__name__)
            if calls.count(function.__name__) == at:
                raise KeyboardInterrupt
            return function(*args)

        return wrapper

    monkeypatch.setattr(activations, "read_sites", stopping(activations.read_sites, 3))
    monkeypatch.setattr(Trainer, "advance", stopping(Trainer.advance, 30))
    for torn in (b"half a row", b""):
        with pytest.raises(KeyboardInterrupt):
            train(activation=activation)
        (kept,) = Path(constants.HF_ASSETS_CACHE).glob("lesion/training/*/activations")
        kept.write_bytes(kept.read_bytes() + torn)
    assert open_dictionary(train(activation=activation)).dictionary.digest() == expected
    assert (calls.count("read_sites"), calls.count("advance")) == (4 + 1, 48 + 1)
    assert not kept.exists()


def test_fine_tuning_and_boosting_mend_a_shift(tmp_path):
    base = train(features=48, k=4)
    for option in ("init", "boost"):
        result = train(AWAY, site=None, **{option: base})
        assert result.summary["fvu"] < 0.7 * result.summary["before"]["fvu"]
        assert lesion.load_result(result.save(tmp_path / option)).summary == result.summary
    assert open_dictionary(tmp_path / "init").dictionary.k == 4
    assert read_dictionary(tmp_path / "boost").boosts == open_dictionary(base).dictionary.digest()
    with pytest.raises(lesion.LesionError, match="another dictionary's error"):
        open_dictionary(tmp_path / "boost")


@pytest.mark.parametrize(
    ("activation", "file"), [("topk", "sae.safetensors"), ("relu", "sae_weights.safetensors")]
)
def test_a_transcoder_is_saved_in_a_format_that_has_it(activation, file, tmp_path):
    result = train(None, site="1.mlp_in", activation=activation, tokens=600, eval_windows=4)
    assert (result.save(tmp_path) / "dictionary" / file).exists()
    assert (str(open_dictionary(tmp_path).site), result.summary["text"]) == ("1.mlp_in", "sampled")
    assert result.summary["fvu"] < 0.9
    assert result.summary["dictionary"]["format"] == open_dictionary(tmp_path).dictionary.format


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"site": None}, "Name the activation"),
        ({"site": "4.resid_pre"}, "out of range"),
        ({"features": 8, "k": 9}, "only 8 features"),
        ({"init": "x", "k": 9}, "keeps the dictionary's shape"),
        ({"learning_rate": 0}, "above 0"),
        ({"learning_rate": 1e30}, "diverged"),
        ({"text": HOME[:2]}, "too short"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(lesion.LesionError, match=message):
        train(**options)
