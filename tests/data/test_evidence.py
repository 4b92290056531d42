"""Which rows count as evidence, and which tokens stand in for one another."""

import numpy as np
import pytest
import torch

import lesion
from lesion.data.tokens import split
from lesion.data.tokens.examples import Example
from lesion.methods.common.dataset import read_dataset
from lesion.methods.common.options import PromptOptions
from lesion.papers.planted import key_prompts
from lesion.stats.bootstrap import Bootstrap
from tests import tiny


def test_a_file_given_four_times_gives_the_single_files_result(planted):
    rows = key_prompts(12)
    once, again = (lesion.sweep(planted, given, units="mlps", progress=False) for given in (rows, rows * 4))
    assert again.tables["scores"].equals(once.tables["scores"])
    assert again.summary["n_prompts"] == 12


def test_one_prompt_is_one_piece_of_evidence_whatever_goes_with_it(planted):
    rows = key_prompts(20)
    copies = [rows[0] | {"counterfactual": row["prompt"]} for row in rows[1:]]
    result = lesion.sweep(planted, copies, ablation="zero", progress=False)
    assert result.summary["n_clear"] == 0
    assert result.tables["scores"]["effect"].abs().max() > 0.1


def test_copies_with_other_spaces_stay_on_one_side_and_are_never_each_others_donor(gpt2):
    texts = [f"Prompt number {word}" for word in "abcdefgh"]
    made = read_dataset(gpt2, PromptOptions([*texts, *(f" {text}" for text in texts[::-1])])).split(
        "resample", 0.25
    )
    assert (len(made.search), len(made.held_out)) == (12, 4)
    pool = {example.context[-1] for example in made.search}
    assert not pool & {example.context[-1] for example in made.held_out}
    assert all(example.donor[-1] in pool - {example.context[-1]} for example in made.examples)


def test_a_span_is_resampled_from_the_other_prompts_span():
    first, second = (
        Example(0, (0, 1, 2, 3, 4), spans=(("s", (1,)),)),
        Example(1, (0, 5, 6, 7), spans=(("s", (3,)),)),
    )
    one, other = split.with_donors([first, second], [first, second], seed=0)
    assert (one.donor_positions()[1], other.donor_positions()[3]) == (3, 1)


FRAMES = {"short": "<s> w0 w1 {} w2 ?", "long": "<s> w5 {} w6 w7 w8 w9 w10"}
KEYS = ["k0", "k1", "k2", "k3"]


def stream(model, rows, **edits):
    return lesion.capture(model, rows, units="1.resid_post", **edits)["1.resid_post"]


@pytest.mark.parametrize("column", [None, "template", "span:key"])
@pytest.mark.parametrize("paired", [False, True])
def test_the_mean_is_taken_within_a_template(column, paired):
    model, rows = tiny.model("gpt2"), []
    for name, frame in FRAMES.items():
        for number, key in enumerate(KEYS):
            row = {"prompt": frame.format(key), "counterfactual": frame.format(f"k{number + 4}")}
            row |= {"template": name, "span:key": key}
            rows.append({kept: row[kept] for kept in ("prompt", "counterfactual" * paired, column) if kept})
    references = stream(model, [row["counterfactual" if paired else "prompt"] for row in rows])
    found = stream(model, rows, edits=lesion.Edit.mean("1.resid_post"))
    for part in (slice(0, 4), slice(4, 8)):
        for values in found[part]:
            torch.testing.assert_close(
                values[1:], torch.stack(references[part]).mean(0)[1:], atol=1e-4, rtol=0
            )


def test_without_a_shared_template_the_mean_at_a_span_is_over_that_span():
    model = tiny.model("llama")
    texts = [
        "<s> k0 w1 w2 w3",
        "<s> w4 w5 k1 w6",
        "<s> w7 k2 w8 w9 w10 w11",
        "<s> w12 w13 w14 w15 k3 w16 w17",
    ]
    rows = [{"prompt": text, "span:key": key} for text, key in zip(texts, KEYS, strict=True)]
    keys = torch.cat(lesion.capture(model, rows, units="1.resid_post@key")["1.resid_post@key"])
    found = stream(model, rows, edits=lesion.Edit.mean("1.resid_post"))
    for values, text, key in zip(found, texts, KEYS, strict=True):
        torch.testing.assert_close(values[text.split().index(key)], keys.mean(0), atol=1e-4, rtol=0)


def test_prompts_that_share_a_variable_are_not_taken_for_a_template():
    model = tiny.model("gpt2")
    texts = [f"{a} {b} ?" for a in KEYS for b in ("w0", "w1", "w2", "w3", "w4")]
    mean = torch.stack(stream(model, texts)).mean(0)
    for values in stream(model, texts, edits=lesion.Edit.mean("1.resid_post")):
        torch.testing.assert_close(values, mean, atol=1e-4, rtol=0)


@pytest.mark.parametrize("edit", [lesion.Edit.mean, lesion.Edit.resample])
@pytest.mark.parametrize("column", ["label", "span:key"])
def test_a_start_that_all_prompts_share_is_replaced_by_itself(edit, column):
    model = tiny.model("gpt2")
    rows = [{"prompt": f"<s> w0 w1 w2 w3 {'w9 ' * n}{key} ?", column: key} for n, key in enumerate(KEYS)]
    rows = lesion.read_prompts(rows, columns="answer=")
    for before, after in zip(
        stream(model, rows), stream(model, rows, edits=edit("1.resid_post")), strict=True
    ):
        torch.testing.assert_close(after[:5], before[:5], atol=1e-4, rtol=0)


def test_no_later_token_is_resampled_from_a_first_one():
    first, second = (
        Example(0, (1, 2, 3), spans=(("s", (0,)),)),
        Example(1, (4, 5, 6, 7), spans=(("s", (1, 2)),)),
    )
    for example in split.with_donors([first, second], [first, second], seed=0):
        assert [there == 0 for there in example.donor_positions()] == [p == 0 for p in range(example.length)]


def test_rows_that_share_a_prompt_give_the_interval_of_the_prompts():
    values = np.random.default_rng(0).normal(size=(2, 6))
    once, again = Bootstrap(range(6), 0), Bootstrap([*range(6)] * 3, 0)
    np.testing.assert_allclose(again.summarise(np.tile(values, 3)), once.summarise(values))
    np.testing.assert_allclose(again.pooled(np.tile(values, 3)), values)
