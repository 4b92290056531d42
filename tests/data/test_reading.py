import csv
import io
import json
import random

import pandas as pd
import pytest

from lesion import LesionError
from lesion.data.files import json_files
from lesion.data.files.columns import MAX_PROMPTS
from lesion.data.prompts import records
from lesion.data.prompts.sources import read_prompts

ROWS = [('Zoë said, "hi"  to', " None", "NA"), ("Agent", "007", "1.50"), (" two\nlines ", "é", "null")]
HEADER = ("prompt", "answer", "wrong_answer")
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def table(header=HEADER, rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def read(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_prompts(path)


def values(source):
    return [(p.text, *p.answers, *p.wrong_answers) for p in source.prompts]


SAVED = {
    "clean.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.txt": table(delimiter="\t"),
    "quoted.CSV": table(quoting=csv.QUOTE_ALL),
    "windows.csv": table().replace("\n", "\r\n"),
    "mac.csv": table().replace("\n", "\r"),
    "bom.csv": table().encode("utf-8-sig"),
    "utf16.csv": table().encode("utf-16"),
    "utf16 with no mark.csv": table().encode("utf-16-be"),
    "header case.csv": table(("Prompt ", "ANSWER", "Wrong Answer")),
    "other tool.csv": table(("clean", "correct", "incorrect")),
    "title.csv": "Prompts,,\n\n" + table(),
    "excel.csv": "sep=;\n" + table(delimiter=";"),
    "blank rows.csv": table(rows=[(), ROWS[0], ("", "", ""), *ROWS[1:], ()]),
    "spare columns.csv": table((*HEADER, "", ""), [(*row, "", "") for row in ROWS]),
    "joined.csv": table(rows=[ROWS[0], HEADER, *ROWS[1:]]),
    "pandas.csv": pd.DataFrame(RECORDS).to_csv(),
    "list.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "prompts": RECORDS}),
    "columns.json": json.dumps(pd.DataFrame(RECORDS).to_dict("list")),
    "pandas.json": pd.DataFrame(RECORDS).to_json(),
    "numbers.json": json.dumps(RECORDS).replace('"1.50"', "1.50"),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "no ending": "\n".join(map(json.dumps, RECORDS)),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_prompts(tmp_path, name):
    assert values(read(tmp_path, name, SAVED[name])) == ROWS


@pytest.mark.parametrize("source", [RECORDS, pd.DataFrame(RECORDS), pd.DataFrame(RECORDS).to_dict("series")])
def test_python_objects_give_the_same_prompts(source):
    assert values(read_prompts(source)) == ROWS


@pytest.mark.parametrize("seed", range(20))
def test_any_text_survives_a_table(tmp_path, seed):
    rng = random.Random(seed)
    rows = [tuple("".join(rng.choices(" ,;\t|\"'\n=é語\\", k=5)) + "x" for _ in HEADER) for _ in range(6)]
    assert values(read(tmp_path, "p.csv", table(rows=rows, delimiter=rng.choice(",;\t|")))) == rows


def test_a_text_file_is_one_prompt_a_line(tmp_path):
    lines = ['"Well", she said; so', "  indented, text, and more words here ", "[1] A note"]
    assert values(read(tmp_path, "p.txt", "\r\n\r\n".join(lines))) == [(line,) for line in lines]


def test_characters_that_are_easy_to_overlook_are_kept_with_a_warning(tmp_path):
    source = read(tmp_path, "p.txt", "a b\na\xa0b\na b \n")
    assert values(source) == [("a b",), ("a\xa0b",), ("a b ",)]
    assert "(U+00A0) at line 2" in source.warnings[0]
    assert "line 3" in source.warnings[1]


@pytest.mark.parametrize(
    ("name", "content", "expected", "warning"),
    [
        ("p.txt", "hot, cold\ndirty, clean\n", [("hot, cold",), ("dirty, clean",)], None),
        ("p.txt", "prompt,answer,name of group\na,b,c\n", [("a", "b")], None),
        ("p.tsv", "prompt\nYou can call, text, or\n", [("You can call, text, or",)], None),
        ("p.json", '{"prompt": "def f():", "answer": "\\n"}', [("def f():", "\n")], None),
        ("p.csv", "prompt,correct\na,True\n", [("a",)], None),
        (
            "p.txt",
            "Clean, dry towels\nHot, soapy water\n",
            [("Clean, dry towels",), ("Hot, soapy water",)],
            None,
        ),
        ("p.txt", "Text\nClean, correct\n", [("Text",), ("Clean, correct",)], None),
        ("p.txt", "Question, answer\nOne, two\n", [("Question, answer",), ("One, two",)], None),
        (
            "p.csv",
            "prompt,answer\na,\"['b', \"\"c'd\"\"]\"\ne,['f' 'g']\n",
            [("a", "b", "c'd"), ("e", "f", "g")],
            None,
        ),
        ("p.csv", "Title\nprompt\na\n", [("a",)], "Line 2 of p.csv was taken as the header"),
    ],
)
def test_input_that_could_be_misread(tmp_path, name, content, expected, warning):
    source = read(tmp_path, name, content)
    assert values(source) == expected
    assert [warning in text for text in source.warnings] == ([True] if warning else [])


def test_a_tsv_without_quoting_keeps_its_quotes(tmp_path):
    assert values(read(tmp_path, "p.tsv", 'prompt\tanswer\n"Go," said\tAnn\n')) == [('"Go," said', "Ann")]


def test_lists_of_answers_and_labels_are_kept():
    (prompt,) = read_prompts([{"prompt": "a", "answer": ["b", 17], "Group": 3}]).prompts
    assert (prompt.answers, prompt.labels) == (("b", "17"), {"group": "3"})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "", "p.csv is empty"),
        ("p.txt", " \n\n", "is empty"),
        ("p.csv", "prompt,answer\n", "is empty"),
        ("p.json", "[]", "is empty"),
        ("p.csv", "sentence,label\na,b\n", "no column named 'prompt'"),
        ("p.csv", "prompt,answer\na,b\nWell, then,c\n", "Line 3 of p.csv has 3 cells"),
        ("p.csv", 'prompt,answer\n"a\nb",c\nd,\n', "no 'answer' at line 4"),
        ("p.csv", 'prompt,answer\n"open,b\nc,d\n', "quotation marks at line 2"),
        ("p.csv", "prompt,Prompt\na,b\n", "two columns named 'prompt'"),
        ("p.csv", "prompt,wrong_answer\na,b\n", "no right ones"),
        ("p.csv", "prompt\n日本の首都は\n".encode("shift_jis"), "Line 2 of p.csv is not valid UTF-8"),
        (
            "p.csv",
            "prompt\nŘeka teče\n".encode("cp1250"),
            "not valid UTF-8",
        ),  # As Windows-1252 it is Øeka teèe.
        ("p.tsv", 'prompt\tanswer\n"a\tb\nc"\td\n', "quotation mark at line 2"),
        ("p.txt", "It is\thot\nIt was\tcold\n", "looks like a table"),
        ("p.csv", "Clean, dry towels\nHot, soapy water\n", "no column named 'prompt'"),
        ("p.csv", "prompt,group,Group\na,b,c\n", "two columns named 'group'"),
        ("p.csv", "context,question,answer\na,b,c\n", "'context' apart"),
        ("p.json", '[["a", "b"], ["c", "d"]]', "Name its parts"),
        ("p.parquet", "prompt\na\n", "cannot be read as Parquet"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": }\n', "Line 2 of p.jsonl is not valid JSON"),
        ("p.json", '[{"prompt": [{"role": "user"}]}]', "item 1 of p.json"),
        ("p.json", '[{"prompt": "\\ud800"}]', "half of a Unicode character"),
        ("p.csv", "word,answer\nhot,cold\ndirty,clean\nup,down\n", "no column named 'prompt'"),
        ("p.xlsx", b"PK\x03\x04\x14\x00\xe0\x9f", "workbook"),
    ],
)
def test_an_unclear_file_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(LesionError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    "text", ["The capital of France is", "Hello", "import os\nos.path.", "2/3 of 9 is", "x" * 5000]
)
def test_a_single_string_is_a_prompt(text):
    assert values(read_prompts(text)) == [(text,)]


@pytest.mark.parametrize("name", ["prompts.cvs", "my prompts.csv", "data/prompts", "my_dataset"])
def test_a_missing_file_is_not_taken_for_a_prompt(name):
    with pytest.raises(LesionError, match=r"does not exist|no file"):
        read_prompts(name)


MANY = MAX_PROMPTS + 1
TOO_MANY = {
    "p.csv": lambda: "prompt\n" + "a\n" * MANY,
    "p.txt": lambda: "a\n" * MANY,
    "p.jsonl": lambda: '{"prompt": "a"}\n' * MANY,
    "list.json": lambda: json.dumps(["a"] * MANY),
    "wrapped.json": lambda: json.dumps(
        {"labels": ["é"], "prompts": [{"clean": "a"}] * MANY}, ensure_ascii=False
    ),
    "pandas.json": lambda: json.dumps({"prompt": dict.fromkeys(range(MANY), "a")}),
    "lists.json": lambda: json.dumps([["a"] * MANY] * 2),
    "p.parquet": lambda: pd.DataFrame({"prompt": ["a"] * MANY}).to_parquet(),
}


@pytest.mark.parametrize("name", TOO_MANY)
def test_too_many_prompts_are_refused_before_any_is_built(tmp_path, monkeypatch, name):
    monkeypatch.delattr(records, "to_prompts")
    with pytest.raises(LesionError, match="more than 100,000 prompts"):
        read(tmp_path, name, TOO_MANY[name]())


def test_the_limit_on_json_counts_rows_and_not_what_is_in_them():
    rows = [{"prompt": "a, [b", "ids": [1, 2, 3, 4]}] * 3
    for content in (
        json.dumps(rows),
        json.dumps({"prompts": rows}),
        "\n".join(map(json.dumps, rows[:1] * 3)),
    ):
        most = 4 if content.count("\n") else 3
        assert not json_files.holds_more(content.encode(), "p.json", most)
        assert json_files.holds_more(content.encode(), "p.json", 2)


@pytest.mark.parametrize("cell", ["5335", "5335.0", "5,335", "5.335", "5 335", "[5335]", 5335, [5335]])
def test_a_token_id_as_people_save_it(cell):
    assert read_prompts([{"clean": "a", "correct_idx": cell}]).prompts[0].answers == (5335,)
