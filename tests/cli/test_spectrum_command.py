import json
import shlex
from pathlib import Path

import pandas as pd
import pytest

import lesion
from lesion.papers.planted import word_tokenizer
from lesion.report.repeat import command
from tests import tiny
from tests.dictionaries.samples import no_report
from tests.spectra import TEXT


@pytest.fixture
def spectrum(cli):
    for folder in ("base", "<b>copy"):
        tiny.model("gpt2").hf_model.save_pretrained(folder)
        word_tokenizer().save_pretrained(folder)
    pd.DataFrame({"body": TEXT}).to_csv("my text.csv", index=False)
    options = [
        "--text",
        "my text.csv",
        "--text-column",
        "body",
        "--length",
        "16",
        "--windows",
        "64",
        "--size",
        "8",
    ]
    return lambda *arguments: cli("spectrum", "base", *options, *arguments)


def test_it_writes_a_report_whose_command_repeats_it(spectrum, cli):
    status, out, _ = spectrum("--layers", "1", "--compare", "<b>copy", "--no-text", "--json", "--out", "a")
    first, page = lesion.load_result("a"), Path("a/report.html").read_text()
    assert (status, json.loads(out)) == (0, first.summary)
    assert Path("a/comparison.csv").read_text().startswith("layer,distance,floor,differs")
    assert "text" not in first.tables
    assert not any(piece in page for piece in ("<b>", 'class="token '))
    assert cli(*shlex.split(command(first))[1:])[0] == 0
    (again,) = Path("runs").glob("spectrum-base-my_text-*")
    for name in ("result.json", "eigenvalues.csv", "arrays.safetensors"):
        assert Path("a", name).read_bytes() == (again / name).read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--layers", "three"], "'three' is not a layer"),
        (["--estimator", "median"], "--estimator cannot be 'median'"),
        (["--text", "absent.txt"], "absent.txt does not exist"),
    ],
)
def test_bad_input_exits_2_before_the_model_is_loaded(spectrum, arguments, message):
    status, out, err = spectrum(*arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


def test_the_compared_model_is_never_replaced(spectrum, cli):
    small = ["--length", "8", "--windows", "4", "--eval-windows", "2", "--sparsity", "0.1", "--no-baselines"]
    with no_report():
        assert cli("prune", "base", *small, "--out", "a")[0] == 0
    status, _, err = spectrum("--compare", "a/model", "--out", "a", "--overwrite")
    assert (status, "its own input" in err, "Loading" in err) == (2, True, False)
