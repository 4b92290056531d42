"""Networks with a known circuit, whose backups wake under every kind of ablation."""

import torch

import lesion
from lesion.papers import planted
from lesion.papers.planted import (
    ANSWER,
    FILLER,
    FLAG,
    FREE,
    HEAD,
    IS_FIRST,
    IS_KEY,
    KEY,
    RELAY,
    WORDS,
    key_prompts,
)
from lesion.units import parse_head

TEXT = [" ".join(FILLER[1 + (row + 1) * place % 19] for place in range(32)) for row in range(16)]
SHORT_TEXT = TEXT[:4]
_MARKS = {"?": RELAY.start, "w0": RELAY.start + 1}


@torch.no_grad()
def network(copiers=("L1H0",), backups=("L3H1",), opposers=(), for_w0=()):
    """At `?`, a copier writes the key to the answer, and a backup writes whatever is still lacking.

    An opposer takes a third of it away, and `for_w0` copy at that word instead.
    """
    model = planted._blank(5, 4, 0)
    for block in model.transformer.h:
        block.attn.c_proj.weight[:, RELAY] = block.mlp.c_proj.weight[:, RELAY] = 0
    words = model.transformer.wte.weight
    words[:, : FREE.start] = model.transformer.wpe.weight[:, : FREE.start] = 0
    words[3:11, KEY], words[3:11, IS_KEY], words[0, IS_FIRST] = torch.eye(8), 1, 1
    for word, mark in _MARKS.items():
        words[WORDS.index(word), mark] = 1
    for names, gain, word in ((copiers, 3, "?"), (backups, 6, "?"), (opposers, -1, "?"), (for_w0, 3, "w0")):
        for name in names:
            _plant(model, parse_head(name), gain, _MARKS[word], tops_up=name in backups)
    return lesion.wrap(model, planted.word_tokenizer())


def _plant(model, head, gain, mark, tops_up):
    attention, eye = model.transformer.h[head.layer].attn, torch.eye(8)
    reads, writes = attention.c_attn.weight, attention.c_proj.weight
    q, k, v = (part * model.config.n_embd + head.index * HEAD for part in range(3))
    for start in (q, k, v):
        reads[:, start : start + HEAD] = 0
    writes[q : q + HEAD] = 0
    reads[mark, q], reads[IS_KEY, k] = 80, 1
    attention.c_attn.bias[q + 1], reads[IS_FIRST, k + 1] = 40, 1
    reads[KEY, v : v + 8], writes[q : q + 8, ANSWER] = gain * eye, eye
    if tops_up:  # Half of its attention goes to the key, and half to what the answer holds so far.
        reads[mark, k], reads[ANSWER, v : v + 8] = 1, -2 * eye
    # The flag stays 0 here, so reading it cancels what the norm subtracts.
    for start in (q, k, v):
        reads[FLAG, start : start + HEAD] = -reads[:, start : start + HEAD].sum(0)


def prompts(n=32, seed=0):
    rows = key_prompts(n, seed)
    for row in rows:
        for column in ("prompt", "counterfactual"):
            row[column] = row[column].replace("w0", "w1")
        row |= {"span:key": row["answer"], "key": row["answer"]}
    return rows


def audit(model, circuit, rows=None, **options):
    options = {"text": TEXT, "progress": False} | options
    return lesion.audit(model, prompts() if rows is None else rows, circuit=circuit, **options)
