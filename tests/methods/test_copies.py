"""Text that is given twice counts once."""

import numpy as np
import pytest
import torch

import lesion
from lesion.data.corpus.corpus import read_text, read_texts
from lesion.data.corpus.windows import resampling, split_windows, windows
from lesion.data.tokens.encoder import Encoder
from lesion.papers.planted import WORDS, word_tokenizer
from tests import spectra, tiny
from tests.dictionaries import samples

ROWS = samples.text(3, 30, 48)
SMALL = {"length": 16, "progress": False}
ENCODER = Encoder(word_tokenizer(), False, None, 50)
SPELLINGS = ("{}", " {}", "{}  ", "\xa0{}")
COPIES = {
    "in turn": [form.format(row) for row in ROWS for form in SPELLINGS],
    "appended": [form.format(row) for form in SPELLINGS for row in ROWS],
}


def prune(text, **options):
    return lesion.prune(tiny.model("gpt2"), text, sparsity=1 / 16, baselines=False, **SMALL, **options)


def adapt(text, folder):
    sae = samples.saved(samples.random("2.resid_pre"), folder)
    return lesion.adapt_dictionary(tiny.model("gpt2"), sae, text, reference=text, tokens=300, **SMALL)


def train(text, _):
    return lesion.train_dictionary(tiny.model("gpt2"), text, site="2.resid_pre", tokens=900, **SMALL)


@pytest.mark.parametrize(
    "method",
    [
        lambda text, _: prune(text),
        adapt,
        train,
        lambda text, _: spectra.fit(tiny.model("gpt2"), text, layers=1),
    ],
    ids=["prune", "adapt", "train-dictionary", "spectrum"],
)
def test_rows_given_four_times_give_the_result_of_rows_given_once(method, tmp_path):
    once, again = method(ROWS, tmp_path / "a"), method(COPIES["appended"], tmp_path / "b")
    assert again.summary == once.summary
    assert "Each row or line was used once" in again.warnings[0]


@pytest.mark.parametrize("order", COPIES)
@pytest.mark.parametrize("name", ["t.txt", "t.csv"])
def test_copies_are_left_out_of_a_file(tmp_path, name, order):
    (tmp_path / name).write_text("\n".join(["text"] * (name == "t.csv") + COPIES[order]), encoding="utf-8")
    documents = read_texts(tmp_path / name, None, None, None)["text"].documents
    assert "\n".join(document.text for document in documents) == "\n".join(ROWS)


def test_short_lines_are_copies_too_but_source_code_stays_as_written():
    lines = [f"w{a} w{b}" for a in range(9) for b in range(9)]
    assert read_texts(["\n".join(lines * 4)], None, None, None)["text"].documents[0].text.split("\n") == lines
    code = "".join(f"def f{n}(x):\n    if x > {n}:\n        x -= {n}\n    return x\n\n" for n in range(20))
    assert read_texts([code], None, None, None)["text"].documents[0].text == code


@pytest.mark.parametrize("joined", [False, True])
def test_test_rows_that_are_the_training_rows_in_disguise_are_refused(joined):
    rows = [f" {row}" for row in reversed(ROWS)]
    with pytest.raises(lesion.LesionError, match="two texts are the same"):
        prune(ROWS, eval_text=["\n".join(rows)] if joined else rows)


def test_only_the_new_test_rows_are_measured_on():
    new = [row.rsplit(" ", 15)[0] for row in samples.text(3, 30, 8, seed=1)]
    result = prune(ROWS, eval_text=[*(f" {row}" for row in ROWS[::-2]), *new])
    ids = torch.tensor([word_tokenizer().encode(row) for row in new])
    expected = tiny.model("gpt2").hf_model(ids, labels=ids).loss.exp().item()
    assert result.summary["perplexity_dense"] == pytest.approx(expected, rel=1e-4)


def test_copies_that_are_no_whole_lines_do_not_cross_the_split():
    def phrases(cut):
        return [window[start : start + 8] for window in cut for start in range(9)]

    rows = [f"w{copy} {row} k{copy}" for copy in range(2) for row in ROWS]
    used, held_out = split_windows(read_text(rows), ENCODER, 16, (60, 60), 0)
    assert len(held_out) > 8
    assert np.mean([phrase in phrases(used) for phrase in phrases(held_out)]) <= 1 / 4
    with pytest.raises(lesion.LesionError, match="largely copies"):
        prune([" ".join(ROWS)], eval_text=[" ".join(ROWS[1:])], windows=200)


def test_one_documents_windows_are_one_piece_of_evidence():
    """Each document has one value, so the interval must be that of eight values and not of 160."""
    rng = np.random.default_rng(0)
    cut = windows(read_text([" ".join(rng.choice(WORDS[3:], 320)) for _ in range(8)]), ENCODER, 16, 160)
    values = np.arange(8.0)
    _, low, high = resampling(cut, 0)[0].summarise(values.repeat(20))
    assert (high - low) / 2 == pytest.approx(2.365 * values.std(ddof=1) / 8**0.5, rel=0.15)
