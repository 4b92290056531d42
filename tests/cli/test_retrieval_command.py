import shlex
from pathlib import Path

import pandas as pd
import pytest

import lesion
from lesion.methods.retrieval.options import RetrievalOptions
from lesion.papers.planted import word_tokenizer
from lesion.report.repeat import command
from tests.needles import HAYSTACK, NEEDLES, network


@pytest.fixture
def retrieval(cli):
    network(waking=["L5H1"]).save_pretrained("m")
    word_tokenizer().save_pretrained("m")
    pd.DataFrame(NEEDLES).to_csv("needles.csv", index=False)
    pd.DataFrame(NEEDLES[:1]).to_csv("one.csv", index=False)
    Path("hay.txt").write_text(HAYSTACK[0])
    options = "--needles needles.csv --haystack hay.txt --length 20,24 --trials 32 --top 1 --max-new-tokens 1"
    return lambda *arguments: cli("retrieval", "m", *options.split(), *arguments)


def test_its_report_repeats_it_and_its_folder_starts_a_backup_search(retrieval, cli):
    status, out, _ = retrieval("--bos", "--out", "a")
    assert (status, "from the needle is L2H0" in out) == (0, True)
    assert set(lesion.load_result("a").tables) <= set(RetrievalOptions.tables)
    assert cli("backups", "m", "--primary", "a", "--out", "b")[0] == 0
    assert lesion.load_result("b").summary["backups"] == ["L5H1"]
    for folder in "ab":
        assert cli(*shlex.split(command(lesion.load_result(folder)))[1:], "--out", f"{folder}2")[0] == 0
        assert Path(folder, "result.json").read_bytes() == Path(f"{folder}2/result.json").read_bytes()


def test_no_text_writes_none_of_the_input(retrieval, cli):
    assert retrieval("--no-text", "--out", "r")[0] == 0
    assert not any(
        b"Question" in path.read_bytes() or b" w9" in path.read_bytes() for path in Path("r").glob("*.*")
    )
    status, _, err = cli("backups", "m", "--primary", "r")
    assert (status, "saved without its text" in err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--length", "long"], "long'. Give numbers of tokens"),
        (["--needles", "hay.txt"], "no column named 'needle'"),
        (["--needles", "one.csv", "--cache"], "need held-out needles"),
    ],
)
def test_bad_input_exits_2_before_the_model_is_loaded(retrieval, arguments, message):
    status, out, err = retrieval(*arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
