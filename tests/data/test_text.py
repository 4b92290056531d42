import itertools
import json

import numpy as np
import pandas as pd
import pytest

from lesion import LesionError
from lesion.data.corpus.corpus import read_text
from lesion.data.corpus.windows import split_windows, windows
from lesion.data.tokens.encoder import Encoder
from lesion.errors import Limit
from lesion.methods.pruning.options import PruneOptions
from lesion.papers.planted import FILLER, word_tokenizer

TEXTS = ['One, "two".', "Très\nbien"]
TABLE = pd.DataFrame({"Id": ["a", "b"], "Body Text": TEXTS})
WORDS = Encoder(word_tokenizer(), False, None, 31)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", TABLE.to_csv(index=False).encode()),
        ("t.csv", ("Export\r\n\r\n" + TABLE.to_csv(sep=";", lineterminator="\r\n")).encode("utf-16")),
        ("t.txt", TABLE.to_csv(sep="\t", index=False).encode("utf-8-sig")),
        ("t.jsonl", TABLE.to_json(orient="records", lines=True).encode()),
        ("t.json", TABLE.to_json().encode()),
        ("t.json", json.dumps({"data": TABLE.to_dict("records")}).encode()),
        ("t.json", json.dumps(TEXTS).encode()),
    ],
)
def test_a_table_gives_its_column_however_it_was_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert [document.text for document in read_text(tmp_path / name, "body_text").documents] == TEXTS


def test_python_objects_give_the_same_text():
    sources = [TEXTS, iter(TEXTS), pd.Series(TEXTS), {"text": TEXTS}, pd.DataFrame({"text": [*TEXTS, None]})]
    assert {read_text(source).digest for source in sources} == {read_text(TABLE, "Body Text").digest}


def test_a_folder_gives_a_document_for_each_file_and_names_what_it_skipped(tmp_path):
    (tmp_path / "b").mkdir()
    for name, content in {
        "a.md": b"text,x\nOne",
        "b/c.py": b"Two",
        ".hidden": b"no",
        "d.zip": b"PK\x03\x04",
    }.items():
        (tmp_path / name).write_bytes(content)
    corpus = read_text(tmp_path)
    assert [document.text for document in corpus.documents] == ["text,x\nOne", "Two"]
    assert "d.zip" in corpus.warnings[0]


def test_a_folder_of_tables_leaves_out_its_notes(tmp_path):
    for name, content in {
        "README.md": "About",
        "info.json": '{"name": "x"}',
        "t.jsonl": '{"text": "One"}',
    }.items():
        (tmp_path / name).write_text(content)
    corpus = read_text(tmp_path)
    assert [document.text for document in corpus.documents] == ["One"]
    assert corpus.warnings[0].startswith("2 of the files")


@pytest.mark.parametrize(
    ("name", "content"),
    [("t.csv", "id,type,body\n1,text,Hello\n2,text,There"), ("t.jsonl", '{"prompt": "a b"}')],
)
def test_no_other_column_stands_in_for_a_missing_one(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(LesionError, match="no column"):
        read_text(tmp_path / name)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (TABLE, {}, "no column 'text' at item 1"),
        (TABLE, {"column": "body text", "group_by": "author"}, "no column 'author'"),
        (TABLE.assign(Id=["a", None]), {"column": "body text", "group_by": "id"}, "'id' at item 2"),
        ([" ", ""], {}, "is empty"),
        ([[1, 2]], {}, "Expected text at item 1"),
        (["\ud83d"], {}, "half of a Unicode character"),
        ("Some words to use", {}, "put a single text in a list"),
        (3, {}, "must be a path"),
    ],
)
def test_what_is_not_text_is_named(source, options, message):
    with pytest.raises(LesionError, match=message):
        read_text(source, **options)


def test_windows_are_runs_of_the_texts_own_tokens(gpt2):
    text = " ".join(f"Sentence {number} is short.\n" for number in range(400))
    found = windows(read_text([text]), Encoder(gpt2.tokenizer, False, 1024, 50257), 16, 1000)
    tokens = gpt2.tokenizer.encode(text.rstrip() + "\n\n", verbose=False)
    assert [token for window in found for token in window] == tokens[: len(tokens) // 16 * 16]


def test_each_window_starts_as_the_tokenizer_starts_a_text():
    found = windows(read_text([" ".join(FILLER)]), Encoder(word_tokenizer(), True, None, 31), 6, 2)
    assert found == [(0, 11, 12, 13, 14, 15), (0, 21, 22, 23, 24, 25)]


@pytest.mark.parametrize("seed", range(3))
def test_a_group_stays_on_one_side_of_the_split(seed):
    labels, rng = ("é{}", "É{} ", "e\u0301{}", "é{}"), np.random.default_rng(0)
    rows = [
        {"text": " ".join(rng.choice(FILLER[3 * who : 3 * who + 3], 40)), "who": label.format(who)}
        for label in labels
        for who in range(6)
    ]
    used, held = split_windows(read_text(rows, group_by="who"), WORDS, 8, (40, 20), seed)
    assert (len(used), len(held)) == (40, 20)
    assert not set().union(*used) & set().union(*held)


def test_a_skipped_files_rows_are_not_quoted(tmp_path):
    (tmp_path / "a.csv").write_text("Ann has measles,3\nBob has mumps,4")
    (tmp_path / "b.json").write_text('{"Ann has measles": 3}')
    (tmp_path / "c.txt").write_text("One")
    (warning,) = read_text(tmp_path).warnings
    assert warning.endswith("were skipped. For example, a.csv has no column named 'text'.")
    assert "measles" not in warning


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.jsonl", b'{"text": "Two"}\n{"text": "Thr', "Line 2 of b.jsonl is not valid JSON"),
        ("b.jsonl", b'{"text": "Two"}\n{"body": "Three"}', "no column 'text' at line 2 of b.jsonl"),
        ("b.csv", "text\né".encode() + b"\xff", "Line 2 of b.csv is not valid UTF-8"),
        ("b.txt", b"Far more text than in the table", "and more in plain files"),
    ],
)
def test_text_in_a_folder_is_never_passed_over(tmp_path, name, content, message):
    (tmp_path / "a.csv").write_text("text\nOne")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LesionError, match=message):
        read_text(tmp_path)


def test_a_result_under_the_folder_is_not_text(tmp_path):
    (tmp_path / "run").mkdir()
    for name in ("a.txt", "run/result.json", "run/arrays.safetensors", "run/report.html"):
        (tmp_path / name).write_text(name)
    assert [document.text for document in read_text(tmp_path).documents] == ["a.txt"]


@pytest.mark.parametrize(
    ("content", "times", "message"),
    [(b"text\n" + b"a\n" * 600_000, 2, "1,000,000 lines"), (None, 3, "more than 256 MB")],
    ids=["lines", "bytes"],
)
def test_files_past_a_limit_are_refused_before_any_is_parsed(tmp_path, monkeypatch, content, times, message):
    for number in range(times):
        with (tmp_path / f"{number}.csv").open("wb") as file:
            file.write(content) if content else file.truncate(100 * 2**20)
    monkeypatch.setattr("lesion.data.files.decoding.read_bytes", lambda path: pytest.fail(f"{path} was read"))
    with pytest.raises(LesionError, match=message):
        read_text(tmp_path)


@pytest.mark.parametrize(
    ("row", "message"), [("", "more than 500 rows"), ("a" * 2**20, "more than 256 MB")], ids="ab"
)
def test_an_endless_iterable_is_refused(monkeypatch, row, message):
    monkeypatch.setattr("lesion.data.corpus.text_files.ROW_LIMIT", Limit(500, "rows"))
    with pytest.raises(LesionError, match=message):
        read_text(itertools.repeat(row))


def test_parquet_is_a_table_of_text_alone_or_in_a_folder(tmp_path):
    pd.DataFrame({"text": ["One", "Two"]}).to_parquet(tmp_path / "train.parquet")
    for source in (tmp_path, tmp_path / "train.parquet"):
        assert [document.text for document in read_text(source).documents] == ["One", "Two"]


def test_a_dataframe_with_two_columns_of_text_is_refused():
    with pytest.raises(LesionError, match="two columns named 'text'"):
        read_text(pd.DataFrame([["One", "Two"]], columns=["text", "text"]))
    assert len(read_text(pd.DataFrame([["One", 1, 2]], columns=["text", "id", "id"])).documents) == 1


def test_a_column_named_path_is_not_recorded_as_the_file():
    options = PruneOptions(pd.DataFrame({"text": TEXTS, "path": "a.txt"}))
    assert options.settings()["text"] is None
