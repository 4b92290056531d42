"""What does scoring every head cost, beside a plain forward pass? And how does memory grow?

.venv/bin/python benchmarks/retrieval.py
"""

import resource
import statistics
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import replace

import torch

import lesion
from lesion.data.needles import built_in
from lesion.data.needles.trials import Builder
from lesion.data.tokens import Encoder
from lesion.engine.contributions import contributions
from lesion.engine.kernels import fast_kernels
from lesion.engine.runner import running
from lesion.methods.retrieval.scoring import of_trial

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def trial(model, length):
    encoder = Encoder(model.tokenizer, False, model.max_tokens, model.anatomy.vocabulary)
    (made,) = Builder(encoder, None, 0, strict=False).trials(built_in.needles(), range(1), [length], [0.5])
    (example,) = encoder.examples([made.prompt(False)], [])
    return replace(example, answers=()), [(len(example.context) - 1, example.answers[0][0])]


def score(runner, example, steps):
    ((_, found),) = contributions(runner, [example], [steps])
    return of_trial(example, steps, found)


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def speed(model):
    example, steps = trial(model, 2048)
    ids, times = torch.tensor([example.context]), {"scoring": [], "plain": [], "plain with our kernels": []}
    for _ in range(6):
        with running(model) as runner:
            times["scoring"].append(seconds(lambda: score(runner, example, steps)))
        for name in list(times)[1:]:
            with torch.no_grad(), nullcontext() if name == "plain" else fast_kernels(model.hf_model):
                times[name].append(seconds(lambda: model.hf_model(ids, use_cache=False, logits_to_keep=1)))
    medians = {name: statistics.median(own[1:]) for name, own in times.items()}
    for name, median in medians.items():
        print(f"{name}: {median:.2f} s, scoring over this {medians['scoring'] / median:.2f}", flush=True)


def memory(model, length):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10

    with running(model) as runner:
        example, steps = trial(model, length)
        before = peak()
        took = seconds(lambda: score(runner, example, steps))
    print(f"{len(example.context)} tokens: {peak() - before:.0f} MB over {before:.0f} MB, {took:.1f} s")


if __name__ == "__main__":
    if sys.argv[1:]:
        memory(lesion.load(MODEL), int(sys.argv[1]))
    else:
        for length in (800, 4000, 8000):
            subprocess.run([sys.executable, __file__, str(length)], check=True)
        speed(lesion.load(MODEL))
