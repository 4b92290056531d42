"""The bytes and the needle accuracy of `lesion.retrieval_cache`, on needles that did not rank the heads.

.venv/bin/python benchmarks/kv_cache.py [TOKENS [TRIALS]]

The heads are ranked at 128 tokens. The haystack is read first and the cache cut, so that the question
cannot fetch the needle before it is evicted.
"""

import copy
import sys
import time
from dataclasses import replace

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

MODEL, SHARES = "HuggingFaceTB/SmolLM2-135M-Instruct", (0.25, 0.39, 0.5)


def rankings(found):
    """The result, and copies of it that rank the KV groups by attention and at random."""
    groups, scores = found.tables["groups"], found.tables["scores"]
    layer, head = scores["unit"].str.extract(r"L(\d+)H(\d+)").astype(int).T.to_numpy()
    size = len(scores) // len(groups)
    by_group = scores.groupby([[f"L{a}KV{b // size}" for a, b in zip(layer, head, strict=True)]])
    attention = groups["unit"].map(by_group["attention"].sum()).rank(ascending=False)
    orders = {"attention": attention, "random": np.random.default_rng(0).permutation(len(groups))}
    others = {name: replace(found, tables={"groups": groups.assign(rank=x)}) for name, x in orders.items()}
    return {"locos": found} | others


def fill(cache, dense):
    """Reading the haystack takes most of the time and is the same for all, so it is done once."""
    for layer, read in zip(cache.layers, dense.layers, strict=True):
        layer.append(read.keys, read.values)
        layer.evict(None)


def reply(model, ids, cache):
    made = model.hf_model.generate(ids, attention_mask=torch.ones_like(ids), cache=cache, max_new_tokens=4)
    return model.tokenizer.decode(made[0, ids.shape[1] :]).strip().partition("\n")[0]


@torch.no_grad()
def main(length=8000, trials=16):
    model, rows = lesion.load(MODEL), []
    results = rankings(lesion.find_retrieval_heads(model, top=5, progress=False))
    options = RetrievalOptions(length=length, trials=2 * trials)
    questions = RetrievalPrompts(encoder_of(model), options).held.questions
    for example, answers in zip(questions.examples, questions.answers, strict=True):
        ids, end = torch.tensor([example.context]), dict(example.spans)[HAYSTACK][-1] + 1
        dense = DynamicCache(config=model.hf_model.config)
        model.hf_model(ids[:, :end], cache=dense, logits_to_keep=1)
        whole = sum(layer.keys.nbytes + layer.values.nbytes for layer in dense.layers)

        def measure(name, share, cache, size, ids=ids, answers=answers):
            start = time.perf_counter()
            right = overlap.is_right(reply(model, ids, cache), answers)
            rows.append((name, share, size / 1e6, right, time.perf_counter() - start))

        measure("all", 1, copy.deepcopy(dense), whole)
        for name, result in results.items():
            for share in SHARES:
                with lesion.retrieval_cache(model, result, share=share) as cache:
                    fill(cache, dense)
                    measure(name, share, cache, cache.nbytes)
    table = pd.DataFrame(rows, columns=["groups by", "share", "MB", "accuracy", "seconds to reply"])
    print(table.groupby(["groups by", "share"], sort=False).mean().round(2))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
