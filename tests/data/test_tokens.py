import random
from collections import Counter
from functools import cache

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import lesion
from lesion import LesionError
from lesion.data.prompts.prompt import JOINS, Prompt
from lesion.data.prompts.sources import read_prompts
from lesion.data.prompts.tasks import ioi
from lesion.data.tokens.encoder import Encoder
from lesion.papers.planted import word_tokenizer
from tests.plain import TOKENIZERS, plain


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
        ("The capital is **", "Rome", "The capital is **Rome"),
        ("日本の首都は", "東京", "日本の首都は東京"),
    ],
)
def test_prompt_and_answer_are_tokenised_as_one_text(encoder, text, answer, whole):
    example = encode(encoder, text, answer)
    assert [*example.context, *example.answers[0]] == encoder.tokenizer.encode(whole)
    assert encoder.tokenizer.decode(example.context) == text.rstrip(" ")


def test_an_answer_never_takes_the_prompts_last_token(gpt2):
    row = {"prompt": "The war ran from 1742 until 17", "answer": ["43", "44"], "wrong_answer": ["00", "41"]}
    assert len(gpt2.tokenizer.encode(" 1700")) == 1
    found = lesion.run(gpt2, [row])
    assert found.token_ids == [gpt2.tokenizer.encode(row["prompt"])]
    right, wrong = (
        torch.tensor([plain(gpt2, row["prompt"], answer) for answer in row[column]]).logsumexp(0)
        for column in ("answer", "wrong_answer")
    )
    assert found.metric.item() == pytest.approx(float(right - wrong), abs=1e-3)


JOINED = [
    ("The National Rowing Club (NR", "C", "C"),
    ("import numpy as np\ngrid = np.", "array", "array"),
    ("Please write to anna@example.", "com", "com"),
    ("The capital of France is Par", "is", "is"),
    ("We had a Big Mac at Mc", "Donald", "Donald"),
    ("He works with Arnold Sch", "warzenegger", "warzenegger"),
    ("The siege went on from 1742 until 17", "50", "50"),
    ("2 4 6 8", "10", " 10"),
    ("id,name,age\n1,Ann,30\nid,name,", "age", "age"),
    ("A B C D", "E", " E"),
    ("The keys to the cabinet", "are", " are"),
    ("The cars", "go", " go"),
    ("It was late.", "Then", " Then"),
    ("The capital of France is", "Paris", " Paris"),
]


def test_a_space_comes_before_an_answer_only_where_it_starts_a_word(gpt2):
    with pytest.warns(UserWarning, match="the model decided"):
        found = lesion.run(gpt2, [{"prompt": text, "answer": answer} for text, answer, _ in JOINED])
    expected = [plain(gpt2, text, meant) for text, _, meant in JOINED]
    assert found.metric.tolist() == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(("join", "space"), [("none", ""), ("space", " ")])
def test_the_user_can_settle_the_join(gpt2, join, space):
    rows = [{"prompt": text, "answer": answer} for text, answer, _ in JOINED[3::5]]
    found = lesion.run(gpt2, read_prompts(rows, join=join))
    expected = [plain(gpt2, row["prompt"], space + row["answer"]) for row in rows]
    assert found.metric.tolist() == pytest.approx(expected, abs=2e-3)


@cache
def sentence_piece():
    """Like Llama 2's, it puts a space before every text, and falls back on bytes."""
    core = Tokenizer(models.BPE(byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    rng = random.Random(0)
    texts = ["".join(rng.choices([w for w in PARTS if "\n" not in w], k=3)) for _ in range(500)]
    core.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=150, initial_alphabet=[*"\n!SoZedQuixt"]))
    return PreTrainedTokenizerFast(tokenizer_object=core)


PARTS = [
    " the",
    " 17",
    "00",
    "35",
    " Par",
    "is",
    "ing",
    " (",
    "NR",
    ".",
    "\n",
    "   ",
    " ",
    "é",
    "東京",
    "**",
    "'s",
]


@pytest.mark.parametrize("name", [*TOKENIZERS, "sentence piece"])
def test_the_tokens_are_the_users_text_and_positions_are_the_prompts_own(name):
    tokenizer = AutoTokenizer.from_pretrained(name) if "/" in name else sentence_piece()
    encoder, rng = Encoder(tokenizer, False, None, 10**6), random.Random(0)

    def text(least):
        return "".join(rng.choices(PARTS, k=rng.randint(least, 3)))

    for _ in range(300):
        before, word, join = "So" + text(0), rng.choice(["Zed", "Quixote"]), rng.choice(JOINS)
        prompt, answers = (
            f"{before}{word}{text(0)}",
            [text(0) + end for end in ("00", rng.choice(["is", "."]))],
        )
        row = {"prompt": prompt, "answer": answers[0], "wrong_answer": answers[1:], "span:who": word}
        (example,) = encoder.examples(read_prompts([row], join=join).prompts, [])
        seen = tokenizer.decode(example.context)
        assert seen in (prompt, prompt.removesuffix(" "))
        assert list(example.context) == tokenizer.encode(seen)
        for answer, tokens in zip(answers, example.answers + example.wrong_answers, strict=True):
            written = {prompt + answer}
            if prompt.endswith(" ") and answer.startswith(" "):
                written.add(prompt + answer[1:])
            elif join != "none" and not (prompt[-1].isspace() or answer[0].isspace()):
                written = {f"{prompt} {answer}"} | (written if join == "auto" else set())
            assert tokenizer.decode(example.context + tokens) in written
        first, *_, last = example.positions(("who",)) * 2
        assert word in tokenizer.decode(example.context[first : last + 1])
        assert word not in tokenizer.decode(example.context[first + 1 :]) + tokenizer.decode(
            example.context[:last]
        )


def test_an_answer_that_the_tokenizer_cannot_write_is_refused():
    with pytest.raises(LesionError, match=r"line 7\. An answer"):
        encode(Encoder(word_tokenizer(), False, 8, 31), "k0", "k9")


def test_text_far_past_the_context_is_refused_from_its_start_alone(encoder, monkeypatch):
    sizes, raw = [], Encoder.raw
    monkeypatch.setattr(Encoder, "raw", lambda self, text: sizes.append(len(text)) or raw(self, text))
    with pytest.raises(LesionError, match="line 7 is longer than the model's context"):
        encode(encoder, "word " * 10**6)
    assert sum(sizes) < 10**5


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
