"""A network that carries a key and a colour to the last token. It answers the key and ignores the colour."""

import numpy as np
import torch

import lesion
from lesion.papers.planted import FILLER, HEAD, KEYS, RELAY, WORDS, planted_model, word_tokenizer

COLOURS = FILLER[:2]
_MARK = RELAY.start + 1


@torch.no_grad()
def network(seed=0):
    """L2H0 copies the key, and L1H1 the colour."""
    model = planted_model("L2H0", shape=(4, 4), seed=seed)
    attention, width = model.transformer.h[1].attn, model.config.n_embd
    for sign, colour in zip((1, -1), COLOURS, strict=True):
        model.transformer.wte.weight[WORDS.index(colour), [RELAY.start, _MARK]] = torch.tensor([sign, 1.0])
    q, k, v = (part * width + HEAD for part in range(3))
    attention.c_attn.bias[q], attention.c_attn.weight[_MARK, k] = 60, 1
    attention.c_attn.weight[:, v] = attention.c_proj.weight[q] = 0
    attention.c_attn.weight[RELAY.start, v] = attention.c_proj.weight[q, RELAY.start + 2] = 1
    return lesion.wrap(model, word_tokenizer())


def prompts(n, seed=0):
    """`coin` is not in the prompt at all."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(n):
        (key, other), colour, filler = rng.permutation(4)[:2], rng.choice(COLOURS), rng.choice(FILLER[2:], 3)
        rows.append(
            {
                "prompt": f"<s> {filler[0]} {KEYS[key]} {filler[1]} {colour} {filler[2]} ?",
                "answer": KEYS[key],
                "wrong_answer": KEYS[other],
                "span:key": KEYS[key],
                "span:colour": colour,
                "key": KEYS[key],
                "size": 10.5**key,
                "colour": colour,
                "coin": rng.choice(["heads", "tails"]),
            }
        )
    return rows


def following(n, rate, seed=0):
    """The colour goes with the key, and so with the answer, in this share of the rows. It is never read."""
    rows = []
    for index, row in enumerate(prompts(n, seed)):
        colour = COLOURS[(row["key"] < "k2") == (index < round(rate * n))]
        text = row["prompt"].replace(f" {row['colour']} ", f" {colour} ")
        kept = {name: row[name] for name in ("answer", "wrong_answer", "span:key")}
        rows.append(kept | {"prompt": text, "span:colour": colour, "colour": colour})
    return rows


def votes(n, seed=0):
    """Three keys vote on the answer. The `first` is a real cause, and agrees with it three times in four."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(n):
        cast, filler = rng.integers(2, size=3), rng.choice(FILLER[2:], 3)
        words = [word for own, key in zip(filler, cast, strict=True) for word in (own, KEYS[key])]
        winner = int(cast.sum() > 1)
        rows.append(
            {
                "prompt": " ".join(["<s>", *words, "?"]),
                "answer": KEYS[winner],
                "wrong_answer": KEYS[1 - winner],
                "span:first": f"{KEYS[cast[0]]}#1",
                "first": KEYS[cast[0]],
            }
        )
    return rows


def cases(seed):
    """For `benchmarks.verdicts`: what each target is, its prompts, and its column."""
    rows = prompts(200, seed)
    yield "one of three causes", votes(200, seed), "first"
    yield "the only cause", rows, "key"
    for rate in (0.9, 0.99):
        yield f"unused, and follows the answer in {rate:.0%}", following(200, rate, seed), "colour"
    flips = np.random.default_rng(seed + 1000).random(200) >= 0.9
    noisy = [
        {name: row[name] for name in ("prompt", "answer", "wrong_answer")}
        | {"y": (row["answer"] == "k0") != flip}
        for row, flip in zip(votes(200, seed), flips, strict=True)
    ]
    yield "the answer, flipped in 10%", noisy, "y"
    yield "unused", rows, "colour"
    yield (
        "unused, with no other column",
        [{n: row[n] for n in ("prompt", "colour")} for row in rows],
        "colour",
    )
    yield "absent", rows, "coin"
