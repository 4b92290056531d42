import json

import pandas as pd
import pytest

from lesion import LesionError
from lesion.data.corpus import read_text
from lesion.data.tokens import Encoder
from lesion.data.windows import split_windows, windows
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
        (["\ud83d"], {}, "half of a character"),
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
    labels = ("é{}", "É{} ", "e\u0301{}", "é{}")
    rows = [{"text": f"{word} " * 30, "who": label.format(word)} for label in labels for word in FILLER[:6]]
    used, held = split_windows(read_text(rows, group_by="who"), WORDS, 8, (40, 20), seed)
    assert (len(used), len(held)) == (40, 20)
    assert not set().union(*used) & set().union(*held)
