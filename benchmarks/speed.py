"""Time GPT-2 head sweeps beside TransformerLens, nnsight and a hook loop, in one process. See `make bench`.

lesion runs whole, set-up included, before and after the others, and the mean counts. The others are timed on
one head of every layer, after a warm-up, and scaled to all heads. Loading is not timed.
All must give the same energies.
"""

import statistics
import sys
from collections.abc import Iterator
from functools import partial
from unittest import mock

import numpy as np
import peers
import torch
from timing import Row, timed

import lesion
from lesion.data.prompts.sources import task_prompts
from lesion.data.tokens.examples import Example
from lesion.engine.forward import kernels
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import Intervention, Zero, ablate
from lesion.engine.forward.runner import running
from lesion.engine.measure import sweep
from lesion.engine.packing.prefix_tree import pack
from lesion.units import Kind, Target

NAME = "openai-community/gpt2"
PRIMARY = ["L9H9", "L9H6", "L10H0"]
SAMPLE = [Target(layer, Kind.HEADS, 5 * layer % 12) for layer in range(12)]
OTHERS = {
    "TransformerLens": peers.transformer_lens,
    "nnsight": peers.nnsight,
    "A careful hook loop": peers.hook_loop,
}


def multiply_rate() -> float:
    """The best float32 GFLOP/s that either library reaches on a 2048³ product, in 30 tries."""
    a, b = torch.randn(2, 2048, 2048)
    products = [lambda: a @ b]
    if kernels.onednn_works():
        packed = kernels.onednn_pack(b)
        products.append(lambda: kernels.onednn_linear(a, packed))
    return 2 * 2048**3 / 1e9 / min(timed(product)[0] for product in products for _ in range(30))


def exact_sweep(model: lesion.Model, examples: list[Example], heads: list[Target]) -> np.ndarray:
    with running(model) as runner:
        return sweep.measure(runner, examples, [Intervention(ablate([h], Zero())) for h in heads]).energy


def without_onednn(model: lesion.Model, examples: list[Example]) -> float:
    """Seconds for the sweep, scaled from the sample. The set-up and the intact pass count once."""
    with mock.patch.object(kernels, "onednn_works", return_value=False):
        fixed, _ = timed(lambda: exact_sweep(model, examples, SAMPLE[-1:]))
        seconds, _ = timed(lambda: exact_sweep(model, examples, SAMPLE))
    return fixed + (seconds - fixed) * model.n_heads


def sweep_gflop(model: lesion.Model, examples: list[Example]) -> float:
    """The weight products that the sweep really computes. Attention's own are left out."""
    with running(model) as runner:
        batches = [
            pack([examples[i] for i in batch], model.device) for batch in Batches(runner, examples).cut()
        ]
    tokens, reads, square = sum(len(batch.tokens) for batch in batches), len(examples), model.anatomy.width**2
    last, total = model.n_layers - 1, 0
    for start in [-1] + [head.layer for head in model.heads]:
        total += 3 * square * tokens * (last - start)  # Queries, keys and values.
        total += 9 * square * (tokens * (last - max(start, 0)) + reads)  # Output projection and MLP.
        total += model.anatomy.width * model.anatomy.vocabulary * reads
    return 2 * total / 1e9


def compare(title: str, model: lesion.Model, texts: list[str]) -> Iterator[Row]:
    tokens = torch.tensor([model.tokenizer.encode(text) for text in texts])
    examples = [Example(row, tuple(ids)) for row, ids in enumerate(tokens.tolist())]
    title = f"{len(tokens)} {title} of {tokens.shape[1]} tokens"
    sweeps, searches, rates = [], [], []

    def time_lesion() -> np.ndarray:
        rates.append(multiply_rate())
        seconds, energies = timed(lambda: exact_sweep(model, examples, model.heads))
        sweeps.append(seconds)
        searches.append(
            timed(lambda: lesion.find_backups(model, texts, primary=PRIMARY, holdout=0, progress=False))[0]
        )
        return energies[[model.heads.index(head) for head in SAMPLE]]

    # A shared machine drifts, so lesion is timed on both sides of the others.
    time_lesion()
    others = {name: peers.time_heads(partial(make, NAME, tokens), SAMPLE) for name, make in OTHERS.items()}
    without, expected = without_onednn(model, examples), time_lesion()
    print(f"Sweeps {np.round(sweeps, 1)} s, searches {np.round(searches, 1)} s", file=sys.stderr)

    job, ours = f"Exact head sweep, {title}", statistics.mean(sweeps)
    for name, (each, found) in others.items():
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
        yield Row(job, ours, name, each * len(model.heads))
    yield Row(job, ours, "lesion without oneDNN", without)
    best = max(rates)
    yield Row(
        job, ours, f"Its products at the best rate, {best:.0f} GFLOP/s", sweep_gflop(model, examples) / best
    )
    for name in ("TransformerLens", "nnsight"):
        both = 2 * others[name][0] * (len(model.heads) - len(PRIMARY))
        yield Row(f"Backup search, {title}", statistics.mean(searches), f"Two sweeps in {name}", both)


def short_prompts() -> Iterator[Row]:
    model = lesion.load(NAME)
    prompts = task_prompts("ioi-coax", 15, model.tokenizer.encode).prompts
    return compare("IOI prompts", model, [prompt.text for prompt in prompts])


def long_prompts() -> Iterator[Row]:
    """Random whole words, one token each, with no first word in common."""
    model = lesion.load(NAME)
    words = [model.tokenizer.decode([token]) for token in range(1000, 10000)]
    words = [word for word in words if word[0] == " " and word[1:].isalpha()]
    chosen = np.random.default_rng(0).choice(words, (8, 200), replace=False)
    return compare("unrelated prompts", model, ["".join(row) for row in chosen])
