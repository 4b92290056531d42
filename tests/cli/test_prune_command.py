import json
import shlex
from pathlib import Path

import pandas as pd
import pytest

import lesion
from lesion.papers.planted import key_prompts
from lesion.report.repeat import command


@pytest.fixture
def prune(cli, planted_folder):
    pd.DataFrame(key_prompts(96)).to_csv("my text.csv", index=False)
    options = ["--text", "my text.csv", "--text-column", "prompt", "--length", "16", "--no-baselines"]
    return lambda *arguments: cli("prune", planted_folder, *options, *arguments)


def test_it_writes_a_model_and_a_report_whose_command_repeats_it(prune, cli):
    status, out, _ = prune("--group-by", "answer", "--sparsity", "0.25", "--no-text", "--json", "--out", "a")
    first = lesion.load_result("a")
    assert (status, json.loads(out)) == (0, first.summary)
    assert len(first.summary["removed"]) == 9
    assert "text" not in first.tables
    assert cli(*shlex.split(command(first))[1:])[0] == 0
    (again,) = Path("runs").glob("prune-planted-my_text-*")
    for name in ("result.json", "model/model.safetensors"):
        assert Path("a", name).read_bytes() == (again / name).read_bytes()

    status, _, err = cli("prune", "a/model", "--out", "a", "--overwrite")
    assert (status, "its own input" in err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sparsity", "50"], "--sparsity cannot be 50"),
        (["--text", "absent.txt"], "absent.txt does not exist"),
        (["--text-column", "body"], "no column named 'body'"),
        (["--out", ".", "--overwrite"], "model/mine.txt is not part of an earlier result"),
    ],
)
def test_bad_input_exits_2_before_the_model_is_loaded(prune, arguments, message):
    Path("model").mkdir()
    Path("model/mine.txt").touch()
    status, out, err = prune(*arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
