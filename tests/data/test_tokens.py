from collections import Counter

import pytest
from tokenizers.processors import TemplateProcessing

from lesion import LesionError
from lesion.data import split
from lesion.data.examples import Example
from lesion.data.prompts import Prompt
from lesion.data.tasks.ioi import ioi
from lesion.data.tokens import Encoder
from lesion.papers.planted import word_tokenizer


@pytest.fixture
def encoder(gpt2):
    return Encoder(gpt2.tokenizer, False, 1024, 50257)


def encode(encoder, text, *answers):
    return encoder.examples([Prompt(text, *((answer,) for answer in answers), place="line 7")], [])[0]


@pytest.mark.parametrize(
    ("text", "answer", "whole"),
    [
        ("It is", " Paris", "It is Paris"),
        ("It is ", "Paris", "It is Paris"),
        ("It is", "Paris", "It is Paris"),
        ("It is ", " Paris ", "It is Paris"),
        ("to the year 17", "35", "to the year 1735"),
        ("It costs $", "5", "It costs $5"),
        ('He said "', "no", 'He said "no'),
        ('say("hello', '"', 'say("hello"'),
        ("Answer:", "yes", "Answer: yes"),
        ("Answer:\n", "yes", "Answer:\nyes"),
        ("日本の首都は", "東京", "日本の首都は東京"),
    ],
)
def test_prompt_and_answer_are_tokenised_as_one_text(encoder, text, answer, whole):
    example = encode(encoder, text, answer)
    assert [*example.context, *example.answers[0]] == encoder.tokenizer.encode(whole)
    assert encoder.tokenizer.decode(example.context) == text.rstrip(" ")


def test_a_token_that_spans_the_join_goes_to_the_answer_with_a_warning(encoder):
    warnings = []
    (example,) = encoder.examples(
        [Prompt("In the year 19", ("99",), (), "On the day 19", place="line 7")], warnings
    )
    assert encoder.pieces(example.answers[0]) == [" 1999"]
    assert encoder.pieces(example.donor) == ["On", " the", " day"]
    assert "line 7" in warnings[0]
    assert "continues the last number" in warnings[1]


def test_answers_that_share_a_first_token_stay_distinct(encoder):
    example = encode(encoder, "She lives in", "New York", "New Jersey")
    assert (encoder.pieces(example.answers[0]), encoder.pieces(example.wrong_answers[0])) == (
        [" New", " York"],
        [" New", " Jersey"],
    )
    with pytest.raises(LesionError, match="line 7 are the same"):
        encode(encoder, "She lives in", "Rome", " Rome")


def test_byte_tokens_are_shown_as_their_characters(encoder):
    assert encoder.pieces(encode(encoder, "東京").context) == ["東", "京"]


@pytest.mark.parametrize(
    ("template", "bos", "text", "expected"),
    [
        ("$A", False, "k0", (3,)),
        ("$A", True, "k0", (0, 3)),
        ("$A", True, "<s> k0 <s>", (0, 3, 0)),
        ("<s> $A", False, "k0", (0, 3)),
        ("<s> $A", True, "<s> k0", (0, 3)),
        ("<s> $A <s>", False, "k0", (0, 3)),
    ],
)
def test_there_is_one_bos_if_the_tokenizer_or_the_user_asks(template, bos, text, expected):
    tokenizer = word_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(template, special_tokens=[("<s>", 0)])
    assert encode(Encoder(tokenizer, bos, 8, 31), text).context == expected


def test_the_context_limit_is_exact(encoder):
    assert encode(encoder, " a" * 1024, "b").length == 1024
    with pytest.raises(LesionError, match="line 7 needs 1,025 tokens"):
        encode(encoder, " a" * 1024, "b c")


def test_the_ioi_task_is_balanced_and_its_pairs_align(encoder):
    prompts = ioi(0, encoder.raw)
    assert Counter(prompt.labels["order"] for prompt in prompts) == {"ABBA": 64, "BABA": 64}
    assert len({prompt.labels["template"] for prompt in prompts}) == 12
    for prompt, example in zip(prompts, encoder.examples(prompts, []), strict=True):
        (right,), (wrong,) = example.answers[0], example.wrong_answers[0]
        assert (example.context.count(right), example.context.count(wrong)) == (1, 2), prompt
        assert len(example.donor) == len(example.context)
        assert not {right, wrong} & set(example.donor)


def test_copies_of_a_prompt_stay_on_one_side_and_are_never_each_others_donor():
    search, held_out = split.hold_out([Example(row, (row % 8,)) for row in range(24)], 0.25, seed=0)
    assert (len(search), len(held_out)) == (18, 6)
    pool = {example.context for example in search}
    assert not pool & {example.context for example in held_out}
    for example in split.with_donors(search + held_out, search, seed=0):
        assert example.donor in pool - {example.context}
