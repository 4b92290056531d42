import json
import random
from functools import cache

import pytest
from transformers import AutoTokenizer

from lesion import LesionError
from lesion.data.prompts.sources import read_prompts, task_prompts
from lesion.data.prompts.tasks import TASKS
from lesion.data.tokens import alignment
from lesion.data.tokens.encoder import Encoder
from lesion.data.tokens.examples import Example
from lesion.papers.planted import word_tokenizer
from tests.plain import TOKENIZERS

TEXT = "Ann met Anna at 3:15, and Ann left"


load_tokenizer = cache(AutoTokenizer.from_pretrained)


def make_encoder(name=TOKENIZERS[0], **options):
    return Encoder(load_tokenizer(name), options.pop("bos", False), None, 10**6, **options)


def span_texts(encoder, example):
    return {
        name: encoder.tokenizer.decode([example.context[p] for p in positions])
        for name, positions in example.spans
    }


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("Anna", (8, 12)),
        (" met ", (4, 7)),
        ("Ann#2", (26, 29)),
        ("3:15", (16, 20)),
        ("4:8", (4, 7)),
        ([0, 3], (0, 3)),
        ("lef", (30, 33)),
    ],
)
def test_a_span_is_a_substring_or_a_range(cell, expected):
    assert read_prompts([{"prompt": TEXT, "Span: Who": cell}]).prompts[0].spans == {"who": expected}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"span:a": "Ann"}, "item 2 .* occurs 2 times"),
        ({"span:a": "Ann#3"}, "not in the prompt"),
        ({"span:a": "Bob"}, "not in the prompt"),
        ({"span:a": "5:99"}, "no range"),
        ({}, "no 'span:a' at item 2"),
        ({"span:a": "met", "span:all": "met"}, "cannot name a span"),
        ({"span:a": "met", "Span:A": "met"}, "two columns"),
    ],
)
def test_an_unclear_span_is_refused_with_its_row(fields, message):
    with pytest.raises(LesionError, match=message):
        read_prompts([{"prompt": TEXT, "span:a": "met"}, {"prompt": TEXT} | fields])


@pytest.mark.parametrize("options", [{}, {"bos": True}, {"chat": True}])
def test_a_span_holds_the_tokens_of_its_characters(options):
    encoder = make_encoder(TOKENIZERS[2], **options)
    row = {"prompt": "A helpful user in 東京 wrote", "span:a": "helpful user", "span:b": "東京"}
    found = span_texts(encoder, encoder.examples(read_prompts([row]).prompts, [])[0])
    assert {name: text.strip() for name, text in found.items()} == {"a": "helpful user", "b": "東京"}


@pytest.mark.parametrize("seed", range(30))
def test_pairs_that_differ_inside_spans_line_up_in_both_directions(seed):
    rng, context, donor, named, ends = random.Random(seed), [], [], [], []
    for number in range(rng.randint(1, 3)):
        gap = list(range(10 * number, 10 * number + rng.randint(1, 3)))
        words, other = ([base + i for i in range(rng.randint(1, 3))] for base in (100, 200))
        named.append((f"s{number}", tuple(range(len(context + gap), len(context + gap + words)))))
        context, donor = context + gap + words, donor + gap + other
        ends.append(len(donor) - 1)
    tail = [50] * rng.randint(0, 2)
    example = alignment.aligned(Example(0, (*context, *tail), donor=(*donor, *tail), spans=tuple(named)))
    if example.alignment is None:
        assert [positions[-1] for _, positions in named] == ends
        return
    back = alignment.swapped(example)
    assert [example.alignment[positions[-1]] for _, positions in named] == ends
    assert {p for _, span in back.spans for p in span} == {p for p, token in enumerate(donor) if token >= 200}
    for pair in (example, back):
        for token, there in zip(pair.context, pair.alignment, strict=True):
            assert pair.donor[there] == token or min(token, pair.donor[there]) >= 100


@pytest.mark.parametrize(
    ("donor", "named", "expected"),
    [
        ((1, 7, 8, 3, 9, 6), {"a": (1,), "b": (3, 4)}, (0, 2, 3, 4, 4, 5)),  # Equal in length, but shifted.
        ((1, 2, 7, 8, 4, 5, 6), {"all": (1, 2, 3), "inner": (2,)}, (0, 1, 3, 4, 5, 6)),
        ((1, 7, 8, 9, 4, 5, 6), {"a": (1,), "b": (2,)}, "refused"),  # Which of the two grew?
        ((9, 7, 8, 3, 4, 5, 6), {"a": (1,)}, "refused"),
        ((9, 7, 3, 4, 5, 6), {"a": (1,)}, None),
        ((1, 7, 8, 9, 4, 5, 6), {"name": (1, 2), "last": (2,)}, (0, 2, 3, 4, 5, 6)),
        ((1, 7, 8, 9, 4, 5, 6), {"name": (1, 2), "first": (1,)}, (0, 1, 3, 4, 5, 6)),
        ((1, 7, 4, 5, 6), {"name": (1, 2), "last": (2,)}, (0, 1, 1, 2, 3, 4)),
        ((7, 8, 9, 3, 4, 5, 6), {"name": (0, 1)}, (0, 2, 3, 4, 5, 6)),  # The first token is an outlier.
        ((7, 8, 2, 3, 4, 5, 6), {"name": (0,)}, "refused"),
        ((7, 3, 4, 5, 6), {"name": (0, 1)}, "refused"),
        ((1, 7, 8, 3, 4, 5, 6), {}, (0, 2, 3, 4, 5, 6)),
        ((1, 7, 8, 3, 4, 9, 9, 6), {}, (0, 2, 3, 4, 6, 7)),
        ((1, 2, 3, 9, 4, 5, 6), {}, (0, 1, 2, 4, 5, 6)),
        ((7, 8, 9, 7, 8, 9, 6), {}, "refused"),
        ((1, 9, 4, 3, 2, 5, 6), {}, "refused"),  # Words moved.
    ],
)
def test_spans_that_shift_nest_or_touch(donor, named, expected):
    found = alignment.aligned(Example(0, (1, 2, 3, 4, 5, 6), donor=donor, spans=tuple(named.items())))
    assert (found.alignment if found else "refused") == expected


def test_the_span_end_is_the_last_token_of_a_chat_template():
    encoder = make_encoder(TOKENIZERS[2], chat=True)
    (example,) = encoder.examples(task_prompts("ioi", 0, encoder.raw).prompts[:1], [])
    assert example.positions(("end",)) == [len(example.context) - 1]


@pytest.mark.parametrize("answer", ["Rome", " Rome"])
def test_a_chat_template_is_applied_once(answer):
    encoder, question = make_encoder(TOKENIZERS[2], chat=True), "Which city is the capital of Italy?"
    written = encoder.tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], tokenize=False, add_generation_prompt=True
    )
    rows = [{"prompt": question, "answer": answer}, {"prompt": written, "answer": answer}]
    for example in encoder.examples(read_prompts([row | {"span:land": "Italy"} for row in rows]).prompts, []):
        assert list(example.context + example.answers[0]) == encoder.tokenizer.encode(written + "Rome")
        assert span_texts(encoder, example) == {"land": " Italy"}
    with pytest.raises(LesionError, match="only one is in the chat template"):
        encoder.examples(read_prompts([{"prompt": written, "counterfactual": question}]).prompts, [])


TALK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": 'Say "hi"'}]
CHATS = {
    "one.json": json.dumps(TALK),
    "record.json": json.dumps({"messages": TALK}),
    "lists.json": json.dumps([TALK]),
    "lines.jsonl": json.dumps({"prompt": TALK}) + "\n",
    "sharegpt.json": json.dumps(
        [
            {
                "conversations": [
                    {"from": "system", "value": "Be brief."},
                    {"from": "human", "value": 'Say "hi"'},
                ]
            }
        ]
    ),
    "parts.json": json.dumps([m | {"content": [{"type": "text", "text": m["content"]}]} for m in TALK]),
    "pandas.csv": f'prompt\n"{str(TALK).replace(chr(34), 2 * chr(34))}"\n',
    "cells.csv": 'Messages\n"' + json.dumps(TALK).replace('"', '""') + '"\n',
}


@pytest.mark.parametrize("name", CHATS)
def test_conversations_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_text(CHATS[name])
    (prompt,) = read_prompts(tmp_path / name).prompts
    assert prompt.messages == (("system", "Be brief."), ("user", 'Say "hi"'))


def test_a_conversation_needs_a_template_and_may_start_the_reply():
    talk = [*TALK, {"role": "assistant", "content": "It is"}]
    prompts = read_prompts(
        [{"messages": talk, "answer": "hi", "counterfactual": "Say no", "span:x": "Say"}]
    ).prompts
    with pytest.raises(LesionError, match="no chat template"):
        make_encoder().examples(prompts, [])
    encoder = make_encoder(TOKENIZERS[2])
    (example,) = encoder.examples(prompts, [])
    text, other = (
        encoder.tokenizer.decode(tokens) for tokens in (example.context + example.answers[0], example.donor)
    )
    assert text.endswith('Say "hi"<|im_end|>\n<|im_start|>assistant\nIt is hi')
    assert other == text.replace('"hi"', "no").removesuffix(" hi")
    assert span_texts(encoder, example) == {"x": "Say"}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("name", TOKENIZERS)
def test_every_task_has_spans_and_level_pairs_under_every_tokenizer(name, task):
    encoder, warnings = make_encoder(name), []
    prompts = task_prompts(task, 0, encoder.raw).prompts[:12]
    for prompt, example in zip(prompts, encoder.examples(prompts, warnings, built_in=True), strict=True):
        assert example.positions(("end",)) == [len(example.context) - 1]
        for span, text in span_texts(encoder, example).items():
            assert span == "end" or text.strip() == prompt.text[slice(*prompt.spans[span])]
        if task != "ioi-coax":
            assert len(example.donor) == len(example.context)
            assert example.donor != example.context
    assert not warnings


@pytest.mark.parametrize("task", TASKS)
def test_a_tokenizer_that_cannot_write_a_task_says_so(task):
    encoder = Encoder(word_tokenizer(), False, None, 100)
    with pytest.raises(LesionError, match="tokenizer has no token"):
        encoder.examples(task_prompts(task, 0, encoder.raw).prompts, [], built_in=True)


def test_a_long_conversation_in_a_cell_is_still_a_conversation():
    content = "word " * 30_000
    (prompt,) = read_prompts([{"prompt": json.dumps([{"role": "user", "content": content}])}]).prompts
    assert prompt.messages == (("user", content),)
