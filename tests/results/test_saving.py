import csv
import errno
import html
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import lesion
from lesion.results import storage
from tests.report import drawing

FIXTURES = Path(__file__).parents[1] / "fixtures"
TEXTS = ["=1+1", " @SUM(A1)", "-3+A1", "'quoted", "NA", "", "007", 'a,"b"\r\nc', "\tx", "語", "x" * 200_000]


@pytest.fixture
def undrawn(result, monkeypatch):
    drawing.blank_pages(monkeypatch)
    return result


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_result_loads_back_exactly(result, tmp_path):
    awkward = pd.DataFrame({"=text": TEXTS, "number": [0.1 + 0.2, np.nan, np.inf, -1e-300] + [1.0] * 7})
    saved = replace(result, tables=result.tables | {"awkward": awkward})
    loaded = lesion.load_result(saved.save(tmp_path / "a" / "b"))
    for name in ("kind", "summary", "settings", "provenance", "warnings"):
        assert getattr(loaded, name) == getattr(saved, name)
    assert list(loaded.tables) == list(saved.tables)
    for name, table in saved.tables.items():
        pd.testing.assert_frame_equal(loaded.tables[name], table, check_exact=True)
    np.testing.assert_equal(loaded.arrays, saved.arrays)
    assert loaded.to_html() == (tmp_path / "a/b/report.html").read_text(encoding="utf-8")
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["b"]


def test_text_is_no_formula_in_a_spreadsheet(undrawn, tmp_path):
    replace(undrawn, tables=undrawn.tables | {"t": pd.DataFrame({"=x": TEXTS[:3], "n": -1.5})}).save(tmp_path)
    with (tmp_path / "t.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["'=x", "n"],
            ["'=1+1", "-1.5"],
            ["' @SUM(A1)", "-1.5"],
            ["'-3+A1", "-1.5"],
        ]


def test_overwriting_must_be_asked_for_and_spares_other_files(undrawn, tmp_path):
    folder = undrawn.save(tmp_path / "r")
    (folder / "notes.csv").write_text("mine")
    before = contents(folder)
    smaller = replace(undrawn, summary=undrawn.summary | {"screen": None}, tables=dict(undrawn.tables))
    del smaller.tables["screen"]
    with pytest.raises(lesion.LesionError, match="--overwrite"):
        smaller.save(folder)
    assert contents(folder) == before
    smaller.save(folder, overwrite=True)
    assert set(contents(folder)) == set(before) - {"screen.csv"}
    assert lesion.load_result(folder).summary["screen"] is None


def test_a_file_that_no_result_wrote_is_never_replaced(undrawn, tmp_path):
    (tmp_path / "scores.csv").write_text("mine")
    with pytest.raises(lesion.LesionError, match="would be lost"):
        undrawn.save(tmp_path, overwrite=True)
    assert contents(tmp_path) == {"scores.csv": b"mine"}


def test_a_full_disk_leaves_no_partial_result_and_keeps_the_old_one(undrawn, tmp_path, monkeypatch):
    before = contents(undrawn.save(tmp_path / "old"))

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(storage.safetensors, "save", full)
    for name in ("old", "new"):
        with pytest.raises(lesion.LesionError, match="No space left"):
            undrawn.save(tmp_path / name, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    assert contents(tmp_path / "old") == before


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("result.json", lambda text: json.dumps({"format": storage.FORMAT + 1}).encode(), "Upgrade lesion"),
        ("result.json", lambda text: text[:50], "result.json is missing or was changed"),
        ("result.json", lambda text: text.replace(b'"scores"', b'"../scores"'), "cannot name a table"),
        ("scores.csv", lambda text: b"\n".join(text.split(b"\n")[:5]), "4 of the"),
        ("scores.csv", lambda text: text.replace(b",", b";"), "columns are not those"),
        ("arrays.safetensors", lambda text: text[:-9], "arrays.safetensors"),
    ],
)
def test_a_newer_or_damaged_result_is_refused(tmp_path, name, change, message):
    for file, content in contents(FIXTURES / "format-1" / "backups").items():
        (tmp_path / file).write_bytes(change(content) if file == name else content)
    with pytest.raises(lesion.LesionError, match=message):
        lesion.load_result(tmp_path)


def test_a_format_1_backups_result_opens_whole_and_draws():
    """The fixture stands for what users have saved. Never regenerate it."""
    loaded = lesion.load_result(FIXTURES / "format-1" / "backups")
    assert loaded.summary["backups"] == ["L4H1", "L0H3"]
    assert list(loaded.tables) == ["scores", "knockout", "controls", "proposal", "screen", "prompts"]
    for name, table in loaded.tables.items():
        expected = pd.read_csv(FIXTURES / "format-1" / "backups" / f"{name}.csv")
        pd.testing.assert_frame_equal(table, expected, check_dtype=False)
    np.testing.assert_allclose(loaded.arrays["single"].mean(1), loaded.tables["scores"]["single"])
    assert loaded.summary["finding"] in loaded.to_html()


def test_a_format_1_sweep_result_opens_whole_and_draws():
    """The fixture stands for what users have saved. Never regenerate it."""
    loaded = lesion.load_result(FIXTURES / "format-1" / "sweep")
    assert {name: len(table) for name, table in loaded.tables.items()} == {
        "scores": 384,
        "screen": 32,
        "prompts": 12,
    }
    scores = loaded.tables["scores"]
    assert set(scores["position"]) == {"-2", "-1"}
    np.testing.assert_allclose(loaded.arrays["effects"].mean(1), scores["effect"][scores["exact"]])
    assert loaded.summary["top"][0] in loaded.to_html()


@pytest.mark.parametrize(
    "name",
    sorted({folder.name for folder in (FIXTURES / "format-1").iterdir()} - {"backups", "sweep"}),
)
def test_every_other_format_1_result_opens_whole_draws_and_saves_again(name, tmp_path):
    """The fixtures stand for what users have saved. Never regenerate them."""
    folder = FIXTURES / "format-1" / name
    loaded = lesion.load_result(folder)
    assert loaded.summary == json.loads((folder / "result.json").read_text(encoding="utf-8"))["summary"]
    again = loaded.save(tmp_path / name)
    page = (again / "report.html").read_text(encoding="utf-8")
    assert loaded.summary["finding"][-30:] in html.unescape(page)
    for file in folder.rglob("*.*"):
        if file.name not in ("result.json", "arrays.safetensors"):
            assert (again / file.relative_to(folder)).read_bytes() == file.read_bytes()
    np.testing.assert_equal(
        lesion.load_result(again).arrays, load_file(folder / "arrays.safetensors") if loaded.arrays else {}
    )
