import itertools
import json
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from lesion import LesionError
from lesion.data.corpus.corpus import read_text
from lesion.data.needles import built_in
from lesion.data.needles.needle import Needle
from lesion.data.needles.reading import read_needles
from lesion.data.needles.trials import Builder, Trial, split_needles
from lesion.data.prompts import chat
from lesion.data.tokens.encoder import Encoder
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
        ({"distractors": {"onehop": "{2} was in the news."}}, "'distractors' at"),
        ({"needle": "{0}"}, "count from 1"),
        ({"needle": "\ud800"}, "half of a Unicode"),
        ({"character_set": [""]}, "'character_set' at"),
        ({"tests": {"t": {"input_args": "Helsinki"}}}, "another shape"),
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


@pytest.mark.parametrize("as_chat", [False, True])
def test_trials_fit_their_length_and_the_span_is_the_needle(tokenizer, as_chat):
    encoder = Encoder(tokenizer, False, None, 49152, as_chat)
    trials = Builder(encoder, None, 0, strict=False).trials(
        built_in.needles(), range(12), [128, 300], [0, 0.5, 1]
    )
    assert len({(round(2 * trial.depth), trial.length) for trial in trials}) == 6
    for trial, example in zip(
        trials, encoder.examples([trial.prompt(as_chat) for trial in trials], []), strict=True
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


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("2,000,000", "1,000,000", False),
        ("5.3", "3.5", False),
        ("5", "-5", False),
        ("March 3, 1990", "March 4, 1990", False),
        ("It is 1000.", "1,000", True),
        ("1990-1995", "1995", True),
        ("the 3rd, 42B", "42b", True),
    ],
)
def test_numbers_must_match_whole(reply, answer, right):
    assert overlap.is_right(reply, [answer]) == right


@pytest.mark.parametrize("cell", ['["Japan", "Nippon"]', "['Japan', 'Nippon']", "['Japan' 'Nippon']"])
def test_a_list_of_answers_survives_a_csv(cell):
    assert read_needles([{"needle": "a", "question": "b", "answer": cell}]).needles[0].answers == (
        "Japan",
        "Nippon",
    )


def test_other_names_for_the_columns_are_read():
    row = {
        "needle": "Ida is in Oslo.",
        "Retrieval Question": "Where?",
        "answer": "Norway",
        "id": 3,
        "note": "x",
    }
    row |= {"answer_aliases": ["Norge"], "answer_prefix": "In", "system_prompt": "Be brief."}
    found = read_needles([row | {"template": "{question}\n{context}"}])
    (needle,) = found.needles
    assert needle.answers == ("Norway", "Norge")
    assert Trial(replace(needle, text=""), "Hay.").prompt(True).messages == (
        ("system", "Be brief."),
        ("user", "Where?\nHay."),
        ("assistant", "In"),
    )
    assert found.warnings == ("These columns of the needles play no part: ['note'].",)


@pytest.mark.parametrize(
    ("column", "change", "message"),
    [
        ("needle", {"haystack": "Hay."}, "'haystack' at item 1"),
        ("needle", {"depth": 0.5}, "'depth' at item 1"),
        ("needle", {"query": "Who?"}, "both 'question' and 'query'"),
        ("needle", {"prefix": "In c"}, "in its own question or prefix"),
        ("context", {"choices": ["c", "d"]}, "'choices' at item 1"),
    ],
)
def test_a_column_that_would_change_the_trial_is_refused(column, change, message):
    with pytest.raises(LesionError, match=message):
        read_needles([{column: "a", "question": "b", "answer": "c"} | change], column)


def test_too_many_needles_are_refused_and_not_cut_short():
    with pytest.raises(LesionError, match="more than 100,000"):
        read_needles({"needle": f"k{i}", "question": "?", "answer": "a"} for i in itertools.count())
    many = {
        "tests": dict.fromkeys(range(400), ENTRY["tests"]["t1"]),
        "questions": dict.fromkeys(range(400), "?"),
    }
    with pytest.raises(LesionError, match="more than 100,000"):
        read_needles([ENTRY | many])


def test_a_repeated_column_and_needles_given_as_questions_are_refused(tmp_path):
    (tmp_path / "n.csv").write_text("needle,question,answer,question\na,b,c,d\n")
    with pytest.raises(LesionError, match="two columns named 'question'"):
        read_needles(tmp_path / "n.csv")
    with pytest.raises(LesionError, match="is a NoLiMa needle"):
        read_needles([ENTRY], "context")


@pytest.mark.parametrize("seed", range(4))
def test_a_reworded_nolima_entry_stays_with_its_original(seed):
    needles = read_needles([ENTRY, ENTRY | {"needle": "On {1} is the boat of {CHAR}."}]).needles
    found, held = split_needles(needles, 0.5, seed)
    assert held
    assert not {n.question for n in found} & {n.question for n in held}


def trial_in(tokenizer, text, answer="Japan", length=200):
    builder = Builder(Encoder(tokenizer, False, None, 49152), read_text([text]), 0, strict=True)
    return builder.trials([Needle("A fact.", "Where?", (answer,))], range(1), [length], [0.5])[0]


@pytest.mark.parametrize("answer", ["St. Louis", "Ft. Worth", "New York City"])
def test_an_answer_is_found_across_a_full_stop_and_in_part(tokenizer, answer):
    with pytest.raises(LesionError, match="already holds"):
        trial_in(tokenizer, "From St. Louis we went to Ft. Worth and New York. " * 40, answer)


def test_unspaced_text_fills_a_trial(tokenizer):
    assert 150 < len(tokenizer.encode(trial_in(tokenizer, "ภาษาไทย" * 300).prompt(False).text)) <= 200


def test_a_reasoning_model_is_asked_to_answer_at_once(tokenizer, monkeypatch):
    template = "{{ messages[0].content }}{% if enable_thinking is false %}<think></think>{% endif %}"
    monkeypatch.setattr(tokenizer, "chat_template", template)
    prompt = trial_in(tokenizer, "It was calm. " * 90).prompt(True)
    assert chat.templated(prompt, tokenizer).text.endswith("<think></think>")
