"""Interventions on modes, against hooks on a plain forward pass."""

import numpy as np
import pytest
import torch

import lesion
from tests import tiny
from tests.dictionaries.samples import no_report
from tests.spectra import fit, plain, steps

PROMPTS = [
    {
        "prompt": f"w1 k{i} w2 w{i} w7",
        "counterfactual": f"w1 k{i + 1} w3 w9 w7",
        "answer": "w4",
        "wrong_answer": "w5",
    }
    for i in range(3)
]
MODES = [0, 3]


@pytest.fixture(scope="module")
def model():
    return tiny.model("gpt2")


@pytest.fixture(scope="module")
@no_report()
def saved(model, tmp_path_factory):
    return lesion.load_result(fit(model).save(tmp_path_factory.mktemp("spectrum")))


def ids(model, column="prompt"):
    return model.tokenizer([row[column] for row in PROMPTS])["input_ids"]


def metric(model, layer, **hooks):
    right, wrong = model.tokenizer.convert_tokens_to_ids(["w4", "w5"])
    logits = plain(model, ids(model), layer, hooks)[3][:, -1]
    return pytest.approx((logits[:, right] - logits[:, wrong]).numpy(), abs=1e-4)


def adding(change):
    return lambda values: values + torch.as_tensor(change).float()


def test_modes_are_the_read_out_of_the_eigenvectors_in_the_tables_order(saved):
    system, table = lesion.Koopman(saved, 2), saved.tables["eigenvalues"].query("layer == 2")
    vectors = np.linalg.pinv(system.C) @ system.modes
    assert system.A @ vectors == pytest.approx(vectors * np.array(table["real"] + 1j * table["imag"]))
    assert saved.tables["layers"]["condition"][1] == pytest.approx(np.linalg.cond(vectors))


@pytest.mark.parametrize(
    ("layer", "factor", "patch", "attention"),
    [(1, 0, False, "live"), (2, 2.5, False, "frozen"), (1, 0, True, "frozen"), (3, 0.5, True, "live")],
)
def test_measured_and_predicted_effects(model, saved, layer, factor, patch, attention):
    system = lesion.Koopman(saved, layer)
    x, u, after, _ = plain(model, ids(model), layer)
    other = system.lift(plain(model, ids(model, "counterfactual"), layer)[0]) if patch else 0
    moved = (factor - 1) * (system.lift(x) - other) @ system.projector(MODES).T
    moved[:, 0] = 0
    transition = system.A + system.B @ system.K * (attention == "live")
    carried, predicted = moved @ system.C.T, moved @ (system.C @ transition).T
    hooks = {"x": adding(carried)} | ({"u": lambda _: u} if attention == "frozen" else {})
    real = (plain(model, ids(model), layer, hooks)[2] - after).numpy()

    found = system.intervene(
        model, PROMPTS, modes=MODES, factor=factor, patch=patch, attention=attention, at="all"
    )
    assert found["intact"].to_numpy() == metric(model, layer)
    assert found["measured"].to_numpy() == metric(model, layer, **hooks)
    assert (found["measured"] - found["intact"]).abs().max() > 0.01
    for name, change in (("predicted", predicted), ("carried", carried)):
        assert found[name].to_numpy() == metric(model, layer, after=adding(change))
        expected = np.linalg.norm(change - real, axis=(1, 2)) / np.linalg.norm(real, axis=(1, 2))
        assert found[f"{name}_error"].to_numpy() == pytest.approx(expected, rel=1e-3)


def test_both_conventions_predict_alike_for_all_modes(model, saved):
    systems = lesion.Koopman(saved, 1), lesion.Koopman(fit(model, layers=1, control="residual"))
    for attention in ("live", "frozen"):
        raw, residual = (
            own.intervene(model, PROMPTS, modes=range(8), attention=attention) for own in systems
        )
        assert raw.to_numpy() == pytest.approx(residual.to_numpy(), abs=1e-4)


def test_a_path_reaches_only_the_receivers_modes(model, saved):
    sender, receiver = lesion.Koopman(saved, 1), lesion.Koopman(saved, 3)
    (x, _, after, _), later = plain(model, ids(model), 1), plain(model, ids(model), 3)[0]
    carried = -sender.lift(x) @ (sender.C @ sender.projector(MODES)).T
    carried[:, :-1] = 0
    real = plain(model, ids(model), 1, {"x": adding(carried)})[2] - after
    taken = (receiver.lift(later + real) - receiver.lift(later)) @ (receiver.C @ receiver.projector(1)).T
    found = sender.intervene(model, PROMPTS, modes=MODES, to=(receiver, 1))
    assert found["measured"].to_numpy() == metric(model, 3, x=adding(taken))
    assert (found["measured"] - found["intact"]).abs().max() > 1e-3


def test_an_edit_does_the_same_in_run(model, saved):
    system = lesion.Koopman(saved, 2)
    measured = system.intervene(model, PROMPTS, modes=MODES, factor=3, at=2)["measured"].to_numpy()
    assert lesion.run(model, PROMPTS, edits=system.edit(MODES, 3, at=2)).metric.numpy() == pytest.approx(
        measured, abs=1e-4
    )


@pytest.mark.parametrize("control", ["raw", "residual"])
def test_the_reduced_model_keeps_its_certificate_on_the_real_writes(model, control):
    system, (x, u, _) = lesion.Koopman(fit(model, layers=2, control=control)), steps(model, 2)
    writes = u - system.lift(x) @ system.K.T * (control == "residual")
    variances, directions = np.linalg.eigh(np.cov(writes.T, ddof=0))
    circle, root = (
        np.exp(1j * np.linspace(0, np.pi, 2000))[:, None, None],
        directions * np.sqrt(variances.clip(0)),
    )

    def response(own):
        return own.C @ np.linalg.solve(circle * np.eye(len(own.A)) - own.A, (own.B @ root)[None])

    reduced = system.reduce(7)
    worst = np.linalg.norm(response(system) - response(reduced), 2, axis=(1, 2)).max()
    assert (reduced.A.shape, reduced.n_unstable) == ((7, 7), (np.abs(system.eigenvalues) > 1).sum())
    assert reduced.bound / 2.1 < worst <= reduced.bound * 1.001 < reduced.unweighted_bound


def test_bad_input_is_refused(model, saved):
    system, narrow = (
        lesion.Koopman(saved, 2),
        lesion.wrap(tiny.network("gpt2", hidden_size=8), model.tokenizer),
    )
    for call, message in (
        (lambda: lesion.Koopman(saved), "Name one that was fitted: 1, 2 and 3"),
        (lambda: lesion.Koopman("runs/a", 2), "takes a result"),
        (lambda: system.projector([8]), "from 0 to 7"),
        (lambda: system.projector([True, False]), "True is not a mode"),
        (lambda: system.projector([]), "modes is empty"),
        (lambda: system.edit(0, float("nan")), "factor is nan"),
        (lambda: system.reduce(9), "order is 9"),
        (lambda: system.lift(np.zeros(3)), "width 3"),
        (lambda: system.intervene(narrow, PROMPTS, modes=0), "width 8"),
        (lambda: system.intervene(model, PROMPTS, modes=0, at=0), "first token"),
        (lambda: system.intervene(model, PROMPTS, modes=0, to=(system, 0)), "No path leads"),
        (lambda: system.intervene(model, PROMPTS, modes=0, to=3), "Give a later layer"),
    ):
        with pytest.raises(lesion.LesionError, match=message):
            call()
    with pytest.warns(UserWarning, match="fitted on other weights"):
        system.intervene(tiny.model("llama"), PROMPTS, modes=0)
