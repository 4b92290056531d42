"""Replacing a result loses nothing of the user's."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import lesion
from lesion.papers.planted import key_prompts
from tests.dictionaries import samples
from tests.report import drawing

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture(autouse=True)
def _no_figures(monkeypatch):
    drawing.blank_pages(monkeypatch)


def opened(kind):
    return lesion.load_result(FIXTURES / kind)


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


@pytest.mark.parametrize(
    "arguments",
    [
        "sweep --prompts r/prompts.csv",
        "sweep --prompts link.csv",
        "probe --target side --prompts ./r/../r/prompts.csv",
        "audit --task ioi --circuit r",
        "audit --task ioi --circuit r/members.csv",
        "backups --task ioi --text r/text.csv",
        "prune --text r",
        "prune --eval-text r/text.csv",
        "adapt --dictionary sae --text mine.txt --reference r/text.csv",
        "spectrum --text r/text.csv",
        "train-dictionary --site 1.resid_pre --text r/text.csv",
        "retrieval --needles r/needles.csv",
        "retrieval --haystack r/text.csv",
    ],
)
def test_a_commands_input_is_refused_before_the_model_is_loaded(cli, arguments):
    audit = opened("audit")
    tables = {
        "prompts": pd.DataFrame(key_prompts(24)).assign(side=["a", "b"] * 12),
        "members": pd.DataFrame({"unit": ["L1H0"], "role": "mover"}),
        "text": pd.DataFrame({"text": ["One.", "Two."]}),
        "needles": pd.read_csv(Path(__file__).parents[2] / "examples" / "needles.csv"),
    }
    before = contents(replace(audit, tables=audit.tables | tables).save("r"))
    Path("link.csv").symlink_to("r/prompts.csv")
    Path("mine.txt").write_text("Three.")
    samples.saved(samples.identity("1.resid_pre", 8), Path("sae"))
    status, _, said = cli(*arguments.split(), "./absent", "--out", "r", "--overwrite")
    assert (status, "its own input" in said, "Loading" in said) == (2, True, False), said
    assert contents("r") == before


def test_saving_from_python_never_replaces_the_prompts(planted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    opened("sweep").save("r")
    pd.DataFrame(key_prompts(2)).to_csv("r/prompts.csv", index=False)
    before, result = contents("r"), lesion.sweep(planted, "r/prompts.csv", units="mlps", progress=False)
    monkeypatch.chdir("r")
    with pytest.raises(lesion.LesionError, match="its own input"):
        result.save(".", overwrite=True)
    assert contents(".") == before


def test_an_untouched_result_is_simply_replaced(tmp_path):
    opened("prune").save(tmp_path / "r")
    assert contents(opened("sweep").save(tmp_path / "r", overwrite=True)) == contents(
        opened("sweep").save(tmp_path / "fresh")
    )


@pytest.mark.parametrize("successor", ["prune", "sweep"])
@pytest.mark.parametrize(
    "name",
    ["curve.csv", "report.html", "arrays.safetensors", "result.json", "model/config.json", "model/mine"],
)
def test_what_was_edited_or_added_is_kept(tmp_path, capsys, name, successor):
    path = opened("prune").save(folder := tmp_path / "r") / name
    if name == "result.json":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"note": "mine"}))
    else:
        with path.open("a") as file:
            file.write("mine")
    top = name.partition("/")[0]
    kept = {f"kept/{file}": content for file, content in contents(folder).items() if file.startswith(top)}
    opened(successor).save(folder, overwrite=True)
    assert contents(folder) == contents(opened(successor).save(tmp_path / "fresh")) | kept
    assert f"Kept in {folder / 'kept'}, since you may have edited them: {top}." in capsys.readouterr().err


def test_files_saved_without_checksums_are_kept_each_time(tmp_path):
    for kept in ("kept", "kept2"):
        shutil.copytree(FIXTURES / "sweep", tmp_path, dirs_exist_ok=True)
        opened("sweep").save(tmp_path, overwrite=True)
        assert contents(tmp_path / kept) == contents(FIXTURES / "sweep")
    assert contents(tmp_path / "kept") == contents(FIXTURES / "sweep")


def test_the_advice_on_a_truncated_index_works(cli, planted_folder):
    pd.DataFrame(key_prompts(2)).to_csv("p.csv", index=False)
    index = opened("sweep").save("r") / "result.json"
    index.write_bytes(index.read_bytes()[:200])
    before = contents("r")
    assert "run the command again with --overwrite" in cli("report", "r")[2]
    command = ["sweep", planted_folder, "--units", "mlps", "--out", "r", "--overwrite", "--prompts"]
    assert "its own input" in cli(*command, "r/prompts.csv")[2]
    assert cli(*command, "p.csv")[0] == 0
    assert lesion.load_result("r").summary["n_prompts"] == 2
    assert all(contents("r/kept")[name] == before[name] for name in ("result.json", "scores.csv"))


def test_another_programs_index_is_not_taken_for_a_damaged_one(tmp_path):
    (tmp_path / "result.json").write_text("{}")
    with pytest.raises(lesion.LesionError, match="not part of an earlier result"):
        opened("sweep").save(tmp_path, overwrite=True)
    assert contents(tmp_path) == {"result.json": b"{}"}
