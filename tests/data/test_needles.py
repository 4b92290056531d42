import json

import pytest
from transformers import AutoTokenizer

from lesion import LesionError
from lesion.data.corpus import read_text
from lesion.data.needles import built_in
from lesion.data.needles.needle import Needle
from lesion.data.needles.reading import read_needles
from lesion.data.needles.trials import Builder, split_needles
from lesion.data.tokens import Encoder
from lesion.stats import overlap

ENTRY = {
    "id": "a",
    "system_prompt": "Be brief.",
    "task_template": "Read this.\n\n{haystack}\n\n{question}",
    "needle": "{CHAR} keeps a boat on {1}.",
    "questions": {"onehop": "Who has been to {2}?", "twohop": "Who has been to {3}?"},
    "character_set": ["Ida", "Omar"],
    "tests": {
        "t1": {"input_args": ["the Seine", "Paris", "France"]},
        "t2": {"input_args": ["a", "b", "c"], "gold_answers": ["none"]},
    },
}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def test_a_nolima_file(tmp_path, tokenizer):
    (tmp_path / "n.json").write_text(json.dumps([ENTRY]))
    needles = read_needles(tmp_path / "n.json").needles
    assert [(n.question, n.answers) for n in needles[1:3]] == [
        ("Who has been to France?", ("{CHAR}",)),
        ("Who has been to b?", ("none",)),
    ]
    (trial,) = Builder(Encoder(tokenizer, False, None, 49152, True), None, 0, strict=True).trials(
        needles, range(1), [96], [0]
    )
    (name,), (system, user) = trial.needle.answers, trial.prompt(True).messages
    assert system == ("system", "Be brief.")
    assert user[1].startswith(f"Read this.\n\n{name} keeps a boat on the Seine. ")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"needle": "{4}"}, "too few arguments"),
        ({"character_set": []}, "no character_set"),
        ({"task_template": "x"}, "needs one"),
    ],
)
def test_a_broken_nolima_entry_is_named(change, message):
    with pytest.raises(LesionError, match=message):
        read_needles([ENTRY | change])


def test_a_table_of_needles(tmp_path):
    (tmp_path / "n.csv").write_text(
        "Needle;Question;Answer;Prefix\nThe code is 007.;Code?;007;It is\n\nA;B;C;\n"
    )
    found = [(n.text, n.answers, n.prefix) for n in read_needles(tmp_path / "n.csv").needles]
    assert found == [("The code is 007.", ("007",), "It is"), ("A", ("C",), "")]


@pytest.mark.parametrize("chat", [False, True])
def test_trials_fit_their_length_and_the_span_is_the_needle(tokenizer, chat):
    encoder = Encoder(tokenizer, False, None, 49152, chat)
    trials = Builder(encoder, None, 0, strict=False).trials(
        built_in.needles(), range(12), [128, 300], [0, 0.5, 1]
    )
    assert len({(trial.depth, trial.length) for trial in trials}) == 6
    for trial, example in zip(
        trials, encoder.examples([trial.prompt(chat) for trial in trials], []), strict=True
    ):
        positions = example.positions(("needle",))
        assert tokenizer.decode([example.context[p] for p in positions]).strip() == trial.needle.text
        assert trial.length - 20 < len(example.context) <= trial.length
        assert (bool(trial.before), bool(trial.after)) == (trial.depth > 0, trial.depth < 1)
        assert tokenizer.decode(example.context).endswith(trial.needle.prefix)


def test_no_built_in_answer_stands_in_its_needle_and_every_literal_one_does():
    for needle in built_in.needles():
        assert not overlap.is_right(needle.text, needle.answers)
        assert overlap.is_right(needle.text, needle.literal.answers)


def test_with_built_in_needles_the_users_sentences_that_hold_an_answer_are_skipped(tokenizer):
    haystack = read_text(["The boat left for Japan. " * 3 + "It was a calm day at sea. " * 9])
    builder = Builder(Encoder(tokenizer, False, None, 49152), haystack, 0, strict=False)
    trials = builder.trials(built_in.needles()[:1], range(4), [90], [0.5])
    assert builder.skipped == {"Japan"}
    assert not any("Japan" in trial.prompt(False).text for trial in trials)


@pytest.mark.parametrize("seed", range(4))
def test_held_out_needles_share_no_text_and_no_answer(seed):
    chained = [Needle(text, "?", (answer,)) for text, answer in ("ax", "by", "ay", "cz")]
    assert sorted(map(len, split_needles(chained, 0.5, seed))) == [1, 3]
    found, held = split_needles(built_in.needles(), 0.5, seed)
    assert not {a for n in found for a in n.answers} & {a for n in held for a in n.answers}
    assert len({n.relation for n in found}) == len({n.relation for n in held}) == 5


def test_word_overlap():
    assert overlap.rouge_l("the cat was under the bed", ["The cat was found under a bed."]) == pytest.approx(
        10 / 13
    )
    assert overlap.is_right("Es ist MÜNCHEN.", ["x", "Mu\u0308nchen"])
    assert overlap.is_right("答えは東京です", ["東京"])
    assert not overlap.is_right("New Delhi, Japanese", ["New York", "Japan"])
