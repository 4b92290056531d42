import json
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import lesion
from lesion.methods.backups.options import BackupOptions
from lesion.papers.planted import key_prompts, planted_model
from lesion.report.repeat import command


@pytest.fixture
def backups(cli, planted_folder):
    pd.DataFrame(key_prompts(24)).assign(note="marker").to_csv("my prompts.csv", index=False)
    return lambda *arguments: cli("backups", planted_folder, "--prompts", "my prompts.csv", *arguments)


def test_it_prints_the_finding_and_the_reports_path_and_can_be_repeated(backups):
    status, out, err = backups("--primary", "2.0")
    finding, report = out.splitlines()
    assert status == 0
    assert finding.startswith("2 heads matter more once L2H0 is removed")
    assert Path(report.removeprefix("Report: ")).is_file()
    assert "Screening" in err
    assert backups("--primary", "L2H0")[:2] == (0, out)
    assert backups("--primary", "L2H0", "--holdout", "0")[0] == 0
    assert len(list(Path("runs").iterdir())) == 2


def test_the_reports_command_repeats_the_result(backups, cli):
    options = ["--primary", "L2H0", "--primary", "L1H1", "--ablation", "mean", "--exact", "--holdout", "0"]
    status, out, _ = backups(*options, "--bos", "--min-gain", "2", "--seed", "3", "--json", "--out", "a")
    first = lesion.load_result("a")
    assert (status, json.loads(out)) == (0, first.summary)
    assert first.summary["primary"] == ["L2H0", "L1H1"]
    assert cli(*shlex.split(command(first))[1:], "--out", "b")[0] == 0
    assert Path("a/result.json").read_bytes() == Path("b/result.json").read_bytes()


def test_the_reports_command_repeats_every_analysis(backups, cli):
    options = [
        "--primary",
        "L2H0",
        "--units",
        "mlps",
        "--known",
        "L5MLP",
        "--synergy",
        "found",
        "--until-gone",
    ]
    options += [
        "--positions",
        "all",
        "--top-logits",
        "9",
        "--text",
        "my prompts.csv",
        "--text-column",
        "prompt",
    ]
    assert backups(*options, "--out", "a")[0] == 0
    first = lesion.load_result("a")
    asked = BackupOptions(task="ioi", compare=True, synergy="found", until_gone=True)
    assert set(first.tables) <= set(asked.tables)
    assert cli(*shlex.split(command(first))[1:], "--out", "b")[0] == 0
    assert Path("a/result.json").read_bytes() == Path("b/result.json").read_bytes()


def test_overwrite_never_takes_the_users_own_file(backups):
    Path("mine").mkdir()
    content = Path("my prompts.csv").rename("mine/prompts.csv").read_bytes()
    status, _, err = backups("--prompts", "mine/prompts.csv", "--out", "mine", "--overwrite")
    assert (status, Path("mine/prompts.csv").read_bytes()) == (2, content)
    assert err.startswith("Error: mine/prompts.csv is not part of an earlier result")


def test_a_file_is_in_the_way_only_of_a_table_that_was_asked_for(backups):
    Path("mine").mkdir()
    Path("mine/rounds.csv").write_text("my own")
    arguments = ["--primary", "L2H0", "--holdout", "0", "--out", "mine", "--overwrite"]
    status, _, err = backups(*arguments, "--until-gone")
    assert (status, "rounds.csv is not part of an earlier result" in err, "Loading" in err) == (
        2,
        True,
        False,
    )
    assert backups(*arguments)[0] == 0
    assert Path("mine/rounds.csv").read_text() == "my own"


def test_new_weights_in_the_same_folder_do_not_replace_the_old_result(cli, planted):
    Path("p.txt").write_text("<s> k1 ?\n<s> k2 ?")
    planted.tokenizer.save_pretrained("model")
    for seed in range(2):
        planted_model("L1H0", seed=seed).save_pretrained("model")
        assert cli("backups", "model", "--prompts", "p.txt", "--units", "mlps", "--primary", "L1H0")[0] == 0
    assert len(list(Path("runs").iterdir())) == 2


def test_no_text_writes_none_of_the_input(backups):
    assert backups("--no-text", "--out", "r")[0] == 0
    assert "token_ids" not in lesion.load_result("r").tables["prompts"]
    for path in Path("r").iterdir():
        assert b"marker" not in path.read_bytes()
        assert b"<s>" not in path.read_bytes()
        assert b"&lt;s&gt;" not in path.read_bytes()


def assert_refused(status, out, err, message):
    assert (status, out) == (2, "")
    assert message in err.splitlines()[-1]
    assert "Traceback" not in err
    assert not [path for path in Path().iterdir() if path.is_dir()]


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (None, ["--primary", "L2H6"], "L2H6 is out of range"),
        (None, ["--primary", "\x1b[2Jnine"], "'\\x1b[2Jnine' is not a head"),
        (None, ["--holdout", "25"], "--holdout cannot be 25"),
        (None, ["--device", "abacus"], "device 'abacus'"),
        (None, ["--dtype", "int8"], "dtype 'int8'"),
        (None, ["--prompts", "absent.csv"], "absent.csv does not exist"),
        (None, ["--out", "."], "not empty"),
        (None, ["--out", "my prompts.csv/r"], "Cannot write"),
        ("", [], "my prompts.csv is empty"),
        ("prompt\nk1\n" + "w1 " * 33, [], "line 3 of my prompts.csv needs 33 tokens"),
    ],
)
def test_bad_input_exits_2_with_its_cause_and_writes_nothing(backups, content, arguments, message):
    if content is not None:
        Path("my prompts.csv").write_text(content)
    assert_refused(*backups(*arguments), message)


def test_help_does_not_import_torch():
    arguments = [sys.executable, "-X", "importtime", "-m", "lesion", "backups", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "--primary" in done.stdout
    assert not {"torch", "pandas"} & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
