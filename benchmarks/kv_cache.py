"""The bytes and the needle accuracy of `lesion.retrieval_cache`, on needles that did not rank the heads.

.venv/bin/python benchmarks/kv_cache.py TOKENS TRIALS SHARE ...

The heads are ranked at 128 tokens. The haystack is read first and the cache cut, so that the question
cannot fetch the needle before it is evicted. Half as many further trials ask for a code of five digits, which
has to be copied over several tokens.
"""

import copy
import sys
from dataclasses import replace
from itertools import cycle

import numpy as np
import pandas as pd
import torch
from transformers import DynamicCache

import lesion
from lesion.data.needles.trials import HAYSTACK
from lesion.methods.common.text import encoder_of
from lesion.methods.retrieval.inputs import RetrievalPrompts
from lesion.methods.retrieval.options import RetrievalOptions
from lesion.stats import overlap

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def rankings(found):
    """For each way to choose groups, the result and its column."""
    size = len(found.tables["scores"]) // len(found.tables["groups"])
    layer, head = found.tables["scores"]["unit"].str.extract(r"L(\d+)H(\d+)").astype(int).T.to_numpy()
    names = [f"L{a}KV{b // size}" for a, b in zip(layer, head, strict=True)]
    groups = found.tables["groups"]["unit"]
    ranks = pd.Series(np.random.default_rng(0).permutation(len(groups)), groups)
    shuffled = replace(
        found, tables={"scores": found.tables["scores"].assign(score=-ranks[names].to_numpy())}
    )
    return {by: (found, by) for by in ("both", "attention", "locos")} | {"random": (shuffled, "locos")}


def trials_of(model, length, trials):
    """Each one's kind, example and answers."""
    things = ("safe", "locker", "gate", "suitcase")
    codes = [
        {
            "needle": f"The code of the {thing} is {code}.",
            "question": f"What is the code of the {thing}?",
            "prefix": f"The code of the {thing} is",
            "answer": str(code),
        }
        for thing, code in zip(cycle(things), np.random.default_rng(1).integers(10_000, 100_000, trials))
    ]
    for kind, needles, count in (("facts", None, 2 * trials), ("codes", codes, trials)):
        options = RetrievalOptions(needles, length=length, trials=count)
        held = RetrievalPrompts(encoder_of(model), options).held.questions
        yield from ((kind, *pair) for pair in zip(held.examples, held.answers, strict=True))


def fill(cache, dense):
    """Reading the haystack takes most of the time and is the same for all, so it is done once."""
    for layer, read in zip(cache.layers, dense.layers, strict=True):
        layer.append(read.keys, read.values)
        layer.evict(None)


def reply(model, ids, cache, n_tokens):
    made = model.hf_model.generate(
        ids, attention_mask=torch.ones_like(ids), cache=cache, max_new_tokens=n_tokens
    )
    return model.tokenizer.decode(made[0, ids.shape[1] :]).strip().partition("\n")[0]


@torch.no_grad()
def main(length, trials, shares):
    model, rows = lesion.load(MODEL), []
    results = rankings(lesion.find_retrieval_heads(model, top=5, progress=False))
    for kind, example, answers in trials_of(model, length, trials):
        ids, end = torch.tensor([example.context]), dict(example.spans)[HAYSTACK][-1] + 1
        dense = DynamicCache(config=model.hf_model.config)
        model.hf_model(ids[:, :end], cache=dense, logits_to_keep=1)
        whole = sum(layer.keys.nbytes + layer.values.nbytes for layer in dense.layers)

        def measure(name, share, cache, size, kind=kind, ids=ids, answers=answers):
            right = overlap.is_right(reply(model, ids, cache, 7 if kind == "codes" else 4), answers)
            rows.append((kind, name, share, size / 1e6, right))

        measure("all", 1, copy.deepcopy(dense), whole)
        for name, (result, by) in results.items():
            for share in shares:
                with lesion.retrieval_cache(model, result, share=share, by=by) as cache:
                    fill(cache, dense)
                    measure(name, share, cache, cache.nbytes)
    table = pd.DataFrame(rows, columns=["needles", "groups by", "share", "MB", "right"])
    groups = table.groupby(["needles", "groups by", "share"], sort=False)
    print(groups.agg(MB=("MB", "mean"), right=("right", "sum"), of=("right", "size")).round())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]), list(map(float, sys.argv[3:])))
