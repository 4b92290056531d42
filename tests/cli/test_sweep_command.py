import json
import shlex
from pathlib import Path

import pandas as pd
import pytest

import lesion
from lesion.papers.planted import key_prompts, word_tokenizer
from lesion.report.repeat import command
from tests import tiny
from tests.cli.test_backups_command import assert_refused


@pytest.fixture
def sweep(cli, planted_folder):
    rows = pd.DataFrame(key_prompts(6))
    rows.assign(**{"span:key": rows["answer"], "span:end": "?"}).to_csv("p.csv", index=False)
    return lambda *arguments: cli("sweep", planted_folder, "--prompts", "p.csv", *arguments)


def test_it_prints_the_finding_and_the_reports_path(sweep):
    status, out, _ = sweep("--ablation", "resample")
    finding, report = out.splitlines()
    assert status == 0
    assert "falls most with L2H0" in finding
    assert (
        Path(report.removeprefix("Report: "))
        .with_name("scores.csv")
        .read_text()
        .startswith("unit,effect,low,high")
    )


@pytest.mark.parametrize(
    "options",
    [
        "--units residual --site attn_out --denoise --at -1 --at key --layers 1-3 --seed 2",
        "--units routes --at end --keys 0,key --metric kl --exact --no-text",
        "--units neurons --ablation mean --bos",
        "--units mlps --to L4H1.q,L5H2.v@key --freeze-mlps",
        "--attribution",
    ],
)
def test_the_reports_command_repeats_the_result(sweep, cli, options):
    status, out, _ = sweep(*options.split(), "--json", "--out", "a")
    first = lesion.load_result("a")
    assert (status, json.loads(out)) == (0, first.summary)
    assert cli(*shlex.split(command(first))[1:], "--out", "b")[0] == 0
    for path in Path("a").iterdir():
        assert path.read_bytes() == Path("b", path.name).read_bytes()
        assert "--no-text" not in options or b"&lt;s&gt;" not in path.read_bytes()


@pytest.mark.parametrize(
    ("options", "message"), [("--units tokens", "--units cannot be"), ("--at verb", "Theirs are: key, end")]
)
def test_bad_input_exits_2_and_writes_nothing(sweep, options, message):
    assert_refused(*sweep(*options.split()), message)


def test_inspect_gives_the_shape_and_what_is_unsupported(cli):
    tiny.network("qwen3_moe").save_pretrained("m")
    word_tokenizer().save_pretrained("m")
    facts = json.loads(cli("inspect", "m", "--json")[1])
    assert [facts[key] for key in ("n_layers", "n_heads", "n_kv_heads", "width")] == [4, 4, 2, 32]
    assert list(facts["unsupported"]) == ["neurons", "chat"]
    status, out, _ = cli("inspect", "m")
    assert status == 0
    assert "Unsupported  neurons: its MLPs" in out
