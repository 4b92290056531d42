"""What scoring every head costs, beside a plain forward pass. See `make bench`.

Run by itself, it shows how memory grows: .venv/bin/python benchmarks/retrieval.py
"""

import resource
import statistics
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

import torch
from timing import Row, timed

import lesion
from lesion.data.needles import built_in
from lesion.data.needles.trials import Builder
from lesion.data.tokens.encoder import Encoder
from lesion.engine.forward.kernels import fast_kernels
from lesion.engine.forward.runner import running
from lesion.methods.retrieval.contributions import contributions
from lesion.methods.retrieval.scoring import of_trial

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def trial(model, length):
    encoder = Encoder(model.tokenizer, False, model.max_tokens, model.anatomy.vocabulary)
    (made,) = Builder(encoder, None, 0, strict=False).trials(built_in.needles(), range(1), [length], [0.5])
    (example,) = encoder.examples([made.prompt(False)], [])
    return replace(example, answers=()), [(len(example.context) - 1, example.answers[0][0])]


def score(runner, example, steps):
    (found,) = contributions(runner, [example], [steps])
    return of_trial(example, steps, found)


def rows():
    model = lesion.load(MODEL)
    example, steps = trial(model, 2048)
    others = {"One forward pass": nullcontext, "The same with lesion's kernels": fast_kernels}
    ids, times = torch.tensor([example.context]), {name: [] for name in ("scoring", *others)}
    for _ in range(6):
        with running(model) as runner:
            times["scoring"].append(timed(lambda: score(runner, example, steps))[0])
        for name, kernels in others.items():
            with torch.no_grad(), kernels(model.hf_model):
                times[name].append(timed(lambda: model.hf_model(ids, use_cache=False, logits_to_keep=1))[0])
    medians = {name: statistics.median(own[1:]) for name, own in times.items()}
    job = f"Retrieval scores of SmolLM2-135M's {len(model.heads)} heads, 2,048 tokens"
    return [Row(job, medians["scoring"], name, medians[name]) for name in others]


def memory(model, length):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10

    with running(model) as runner:
        example, steps = trial(model, length)
        before = peak()
        took, _ = timed(lambda: score(runner, example, steps))
    print(f"{len(example.context)} tokens: {peak() - before:.0f} MB over {before:.0f} MB, {took:.1f} s")


if __name__ == "__main__":
    if sys.argv[1:]:
        memory(lesion.load(MODEL), int(sys.argv[1]))
    else:
        for length in (800, 4000, 8000):
            subprocess.run([sys.executable, __file__, str(length)], check=True)
