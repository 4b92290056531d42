"""A network whose head L2H0 reads the key `k3` in a needle and writes another word, `w3`."""

import lesion
from lesion.papers.planted import ANSWER, FILLER, planted_model, word_tokenizer

HAYSTACK = ["\n\n".join(f"{FILLER[8 + i % 12]} {FILLER[8 + 5 * i % 12]}" for i in range(40))]
NEEDLES = [{"needle": f"k{i}", "question": "?", "answer": f"w{i}"} for i in range(8)]
OPTIONS = {"haystack": HAYSTACK, "length": 24, "trials": 32, "top": (1, 2), "max_new_tokens": 1}


def network(literal=False, **parts):
    """L4H4 attends to the key as much, and writes nothing."""
    model = planted_model("L2H0", helpers=["L4H4"], **parts)
    model.transformer.h[4].attn.c_proj.weight.data[64:80] = 0
    if not literal:
        model.lm_head.weight.data[11:19, ANSWER] = model.lm_head.weight.data[3:11, ANSWER]
        model.lm_head.weight.data[3:11, ANSWER] = 0
    return model


def find(model=None, needles=NEEDLES, **options):
    wrapped = lesion.wrap(model or network(), word_tokenizer())
    return lesion.find_retrieval_heads(wrapped, needles, progress=False, **OPTIONS | options)
