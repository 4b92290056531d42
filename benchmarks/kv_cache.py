"""The bytes and the needle accuracy of `lesion.retrieval_cache`, on needles that did not rank the heads.

.venv/bin/python benchmarks/kv_cache.py TOKENS TRIALS SHARE ...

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
    return {"locos": (found, "locos"), "attention": (found, "attention"), "random": (shuffled, "locos")}


def fill(cache, dense):
    """Reading the haystack takes most of the time and is the same for all, so it is done once."""
    for layer, read in zip(cache.layers, dense.layers, strict=True):
        layer.append(read.keys, read.values)
        layer.evict(None)


def reply(model, ids, cache):
    made = model.hf_model.generate(ids, attention_mask=torch.ones_like(ids), cache=cache, max_new_tokens=4)
    return model.tokenizer.decode(made[0, ids.shape[1] :]).strip().partition("\n")[0]


@torch.no_grad()
def main(length, trials, shares):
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
        for name, (result, by) in results.items():
            for share in shares:
                with lesion.retrieval_cache(model, result, share=share, by=by) as cache:
                    fill(cache, dense)
                    measure(name, share, cache, cache.nbytes)
    table = pd.DataFrame(rows, columns=["groups by", "share", "MB", "accuracy", "seconds to reply"])
    print(table.groupby(["groups by", "share"], sort=False).mean().round(2))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]), list(map(float, sys.argv[3:])))
