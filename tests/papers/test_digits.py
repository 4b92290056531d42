from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import lesion
from lesion.papers import digits
from lesion.papers.digits import analyses, task, training
from lesion.papers.digits.muon import orthogonalised
from lesion.progress import SILENT
from tests.report import drawing

TINY = training.DigitsRecipe(layers=1, width=8, heads=2, batch=8, steps=6, papers=False)


@pytest.fixture(scope="module")
def model():
    return lesion.load(digits.SHIPPED)


def test_the_data_and_its_split():
    splits = task.splits()
    assert (
        len({tuple(row) for rows in splits.values() for row in rows})
        == sum(map(len, splits.values()))
        == 119_628
    )
    for name in ("validation", "test"):
        numbers, bases = (set(splits[name][:, column]) for column in (0, 1))
        assert (len(numbers), len(bases)) == (100, 5)
        assert not any(n in numbers and b in bases for n, b, _ in splits["train"].tolist())
    for n, b, d in splits["test"].tolist():
        assert int(task.text(n, b, d)[1]) == int(np.base_repr(n, b).zfill(10)[-1 - d], b)
    (tokens,) = task.sequences(np.array([[255, 16, 0]]))
    assert {task.tokenizer().decode(tokens[order]) for order in task.ORDERS} > {
        "N255B16D0O15E",
        "D0B16N255O15E",
    }


def test_the_shipped_model_does_the_task(model):
    tokens = torch.tensor(task.sequences(task.splits()["test"]))
    said = model.hf_model(tokens[:, :11]).logits[:, 9:].argmax(-1)
    assert (said == tokens[:, 10:12]).all(1).float().mean() > 0.95
    assert sum(file.stat().st_size for file in digits.SHIPPED.iterdir()) < 5e6


def test_patching_d_in_every_layer_gives_exactly_the_donors_logits(model):
    routes = [f"{layer}.route@-1+continuation:8" for layer in range(model.n_layers)]
    cases = [(255, 16, 0, 1), (907, 7, 3, 0), (64, 2, 6, 5)]
    donors = [task.text(n, b, other) for n, b, _, other in cases]
    rows = [
        {"prompt": task.text(n, b, d)[0], "counterfactual": donor, "answer": answer}
        for (n, b, d, _), (donor, answer) in zip(cases, donors, strict=True)
    ]
    patched = lesion.run(model, rows, edits=[lesion.Edit.resample(routes)])
    tokens = torch.tensor([model.tokenizer.encode("".join(donor)) for donor in donors])
    logits = model.hf_model(tokens).logits.detach()
    torch.testing.assert_close(patched.logits, logits[:, 9], atol=1e-4, rtol=1e-5)
    both = logits[:, 9:11].log_softmax(-1).gather(2, tokens[:, 10:, None]).sum((1, 2))
    torch.testing.assert_close(patched.metric, both, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("papers", [False, True])
def test_an_interrupted_training_ends_as_a_whole_one(papers, tmp_path, monkeypatch):
    splits = {name: rows[:4] for name, rows in task.splits().items()}  # An epoch ends after three steps.
    monkeypatch.setattr(task, "splits", lambda: splits)
    recipe, advance, steps = replace(TINY, papers=papers), training.DigitsTrainer.advance, []
    whole = load_file(training.train(recipe, 0, tmp_path / "a", "cpu", SILENT) / "model.safetensors")

    def interrupted(trainer):
        steps.append(trainer.step)
        if len(steps) == 4:
            raise KeyboardInterrupt
        advance(trainer)

    monkeypatch.setattr(training, "_SAVE_SECONDS", -1)
    monkeypatch.setattr(training.DigitsTrainer, "advance", interrupted)
    with pytest.raises(KeyboardInterrupt):
        training.train(recipe, 0, tmp_path, "cpu", SILENT)
    folder = training.train(recipe, 0, tmp_path, "cpu", SILENT)
    assert steps == [0, 1, 2, 3, 3, 4, 5]
    torch.testing.assert_close(load_file(folder / "model.safetensors"), whole, atol=0, rtol=0)
    (folder / "training.safetensors").write_text("damaged")
    with pytest.raises(lesion.LesionError, match="delete it"):
        training.train(recipe, 0, tmp_path, "cpu", SILENT)


def test_muon_keeps_the_singular_vectors_and_levels_their_values():
    matrix = torch.randn(1, 24, 8, generator=torch.Generator().manual_seed(0))
    u, _, v = torch.linalg.svd(matrix[0], full_matrices=False)
    torch.testing.assert_close(u.T @ orthogonalised(matrix)[0] @ v.T, torch.eye(8), atol=0.35, rtol=0)


def test_the_protocol_measures_every_claim_that_fits_the_models_depth(cli, monkeypatch):
    drawing.blank_pages(monkeypatch)
    whole = analyses.prompts
    monkeypatch.setattr(analyses, "prompts", lambda split: whole(split).head(60))
    assert cli("reproduce", "digits", "--out", "r")[0] == 0
    assert not any(str(digits.SHIPPED).encode() in file.read_bytes() for file in Path("r").glob("*.*"))
    claims = lesion.load_result("r").tables["claims"].set_index("quantity")
    assert (claims["status"] == "not run").equals(claims.index.to_series().str.endswith("of 10"))
    assert claims.loc["Small model patch d donor", "measured"] == 1
    # The small model says nothing of the paper's, whichever way it comes out.
    assert (claims["status"] == "inconclusive").sum() == len(claims) - 7


def test_a_probe_at_the_first_digit_reads_the_models_own_and_not_the_true_one():
    blank, rows = lesion.wrap(training.network(TINY).eval(), task.tokenizer()), analyses.prompts("test")[:40]
    tokens = torch.tensor(
        [task.tokenizer().encode(x) for x in analyses._with_first_digit(blank, rows)["prompt"]]
    )
    assert tokens[:, 10].equal(blank.hf_model(tokens[:, :10]).logits[:, -1].argmax(-1))
