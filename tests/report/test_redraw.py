import errno
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import lesion

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture
def folder(tmp_path):
    """A result without figures, which is quick to draw."""
    return lesion.load_result(FIXTURES / "reproduce").save(tmp_path / "result")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit_index(folder, change):
    index = json.loads((folder / "result.json").read_bytes())
    change(index)
    (folder / "result.json").write_text(json.dumps(index))


def add_warning(folder):
    edit_index(folder, lambda index: index["warnings"].append("Look \x1b[2Jagain."))


def test_it_draws_the_same_page_without_torch(folder):
    before = contents(folder)
    (folder / "report.html").unlink()
    code = (
        "import sys; sys.modules.update(torch=None, transformers=None); import lesion.cli; lesion.cli.main()"
    )
    run = subprocess.run([sys.executable, "-c", code, "report", folder], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, f"Report: {folder / 'report.html'}\n"), run.stderr
    assert contents(folder) == before


def test_an_untouched_report_is_replaced_and_stays_private(cli, folder):
    report, names = folder / "report.html", set(contents(folder))
    report.write_bytes(report.read_bytes().replace(b"\n", b"\r\n"))
    report.chmod(0o600)
    add_warning(folder)
    status, _, stderr = cli("report", folder)
    assert (status, set(contents(folder)), report.stat().st_mode & 0o777) == (0, names, 0o600)
    assert r"Look \x1b[2Jagain." in stderr
    assert r"Look \x1b[2Jagain." in report.read_text(encoding="utf-8")


def test_each_edited_report_is_kept(cli, folder):
    drawn = (report := folder / "report.html").read_bytes()
    edits = {"report.old.html": drawn.replace(b"<main>", b"<main>Mine"), "report.old2.html": drawn + b"\xff"}
    for name, edited in edits.items():
        report.write_bytes(edited)
        assert f"kept as {folder / name}" in cli("report", folder)[2]
    assert contents(folder).items() >= (edits | {"report.html": drawn}).items()


def test_out_leaves_the_result_alone_and_replaces_no_other_file(cli, folder, tmp_path):
    add_warning(folder)
    before = contents(folder)
    assert cli("report", folder, "--out", "pages/a.html")[0] == 0
    assert "again." in (tmp_path / "pages/a.html").read_text(encoding="utf-8")
    (tmp_path / "link").symlink_to(folder / "report.html")
    for out, message in ((folder / "claims.csv", "would be lost"), ("pages", "a folder"), ("link", "a link")):
        status, _, stderr = cli("report", folder, "--out", out)
        assert status == 2
        assert message in stderr
    assert contents(folder) == before


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, None])
def test_a_failed_or_forbidden_write_changes_nothing(cli, folder, monkeypatch, code):
    def fail(_):
        raise OSError(code, os.strerror(code))

    (folder / "report.html").write_text("Mine")
    before = contents(folder)
    # Root may write anywhere, so real permissions would not do.
    monkeypatch.setattr(os, *(("fsync", fail) if code else ("access", lambda *_: False)))
    status, _, stderr = cli("report", folder)
    assert (status, contents(folder)) == (2, before)
    assert f"{os.strerror(code) if code else 'read-only'}. Pass --out FILE" in stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index: index.update(format=99), "format 99"),
        (lambda index: index.update(kind="later"), "kind 'later'. Upgrade"),
        (lambda index: index.update(warnings=[3]), "a warning is not text"),
        (lambda index: index["summary"].pop("finding"), "'finding'"),
        (lambda index: index["provenance"].pop("model"), "'model' is missing"),
        (lambda index: index["tables"].pop("claims"), "'claims' is missing"),
        (lambda index: index["tables"].update(claims=None), "'claims' lacks its rows"),
        (lambda index: index["tables"]["claims"]["columns"].update(claim="int64"), "in 'claim', a column of"),
    ],
)
def test_an_index_that_was_edited_or_is_newer_gives_one_message(cli, folder, change, message):
    edit_index(folder, change)
    before = contents(folder)
    status, stdout, stderr = cli("report", folder)
    assert (status, stdout, stderr.count("\n"), contents(folder)) == (2, "", 1, before)
    assert message in stderr


def test_a_wrong_path_points_to_the_right_one(cli, folder, tmp_path):
    for path in (folder / "result.json", tmp_path):
        assert f"such as {folder}." in cli("report", path)[2]
    shutil.move(folder, tmp_path / "result.partial")
    assert "has not finished" in cli("report", folder)[2]


def test_an_edited_table_is_flagged_and_other_line_ends_are_not(cli, folder):
    saved, table = lesion.load_result(folder), folder / "claims.csv"
    header, *rows = table.read_bytes().splitlines()
    table.write_bytes(b"\xef\xbb\xbf" + b"\n".join([header, *rows]))
    assert lesion.load_result(folder).warnings == saved.warnings
    table.write_bytes(b"\n".join([header, *reversed(rows)]))
    assert "claims.csv was edited" in cli("report", folder)[2]
    assert "claims.csv was edited" in (folder / "report.html").read_text(encoding="utf-8")


def test_a_name_that_is_not_utf8_can_be_drawn(folder, tmp_path):
    result = lesion.load_result(folder)
    replace(result, summary=result.summary | {"finding": "caf\udce9"}).save(tmp_path / "odd")
    assert r"caf\udce9" in (tmp_path / "odd/report.html").read_text(encoding="utf-8")


def test_an_index_with_sorted_keys_gives_the_same_tables(folder):
    saved, index = lesion.load_result(folder), folder / "result.json"
    index.write_text(json.dumps(json.loads(index.read_bytes()), sort_keys=True))
    loaded = lesion.load_result(folder)
    assert loaded.warnings == saved.warnings
    assert loaded.tables["claims"].equals(saved.tables["claims"])
