"""Time GPT-2 head sweeps beside TransformerLens, nnsight and a hook loop, in one process. See `make bench`.

lesion runs whole, set-up included, and the median of three runs counts. The others are timed on one head
of every layer, after a warm-up, and scaled to all heads. Loading is not timed.
All must give the same energies.
"""

import platform
import time
from collections.abc import Callable
from importlib.metadata import version
from unittest import mock

import numpy as np
import peers
import torch

import lesion
from lesion.data.examples import Example
from lesion.data.sources import task_prompts
from lesion.engine import kernels, sweep
from lesion.engine.batching import split_blocks
from lesion.engine.edits import Zero, ablate
from lesion.engine.layout import pack
from lesion.engine.runner import running
from lesion.engine.work import Trial
from lesion.units import Head

NAME = "openai-community/gpt2"
PRIMARY = ["L9H9", "L9H6", "L10H0"]
SAMPLE = [Head(layer, 5 * layer % 12) for layer in range(12)]
OTHERS = {"TransformerLens": peers.transformer_lens, "nnsight": peers.nnsight, "hook loop": peers.hook_loop}


def timed(work: Callable[[], object]) -> tuple[float, object]:
    start = time.perf_counter()
    value = work()
    return time.perf_counter() - start, value


def multiply_rates() -> dict[str, float]:
    """The best float32 GFLOP/s of each library on a 2048³ product."""
    a, b = torch.randn(2, 2048, 2048)
    products = {"torch.mm": lambda: a @ b}
    if kernels.onednn_works():
        packed = kernels.onednn_pack(b)
        products["oneDNN"] = lambda: kernels.onednn_linear(a, packed)
    return {name: 2 * 2048**3 / 1e9 / min(timed(f)[0] for _ in range(30)) for name, f in products.items()}


def exact_sweep(model: lesion.Model, examples: list[Example]) -> np.ndarray:
    with running(model) as runner:
        return sweep.measure(runner, examples, [Trial(ablate([h], Zero())) for h in model.heads]).energy


def sweep_gflop(model: lesion.Model, examples: list[Example]) -> float:
    """The weight products that the sweep really computes. Attention's own are left out."""
    with running(model) as runner:
        blocks = [
            pack([examples[i] for i in block], model.device) for block in split_blocks(runner, examples)
        ]
    tokens, reads, square = sum(len(block.tokens) for block in blocks), len(examples), model.anatomy.width**2
    last, total = model.n_layers - 1, 0
    for start in [-1] + [head.layer for head in model.heads]:
        total += 3 * square * tokens * (last - start)  # Queries, keys and values.
        total += 9 * square * (tokens * (last - max(start, 0)) + reads)  # Output projection and MLP.
        total += model.anatomy.width * model.anatomy.vocabulary * reads
    return 2 * total / 1e9


@torch.no_grad()
def sample_sweep(make: Callable[..., peers.Ablate], tokens: torch.Tensor) -> tuple[float, np.ndarray]:
    """Seconds a head, and [sample, prompts] energies."""
    run = make(NAME, tokens)
    clean = run(None).clone()
    p = clean.softmax(-1)

    def energy(head: Head) -> np.ndarray:
        change = run(head) - clean
        return (p * (change - (p * change).sum(-1, keepdim=True)) ** 2).sum(-1).numpy()

    energy(SAMPLE[-1])
    seconds, energies = timed(lambda: np.stack([energy(head) for head in SAMPLE]))
    return seconds / len(SAMPLE), energies


def compare(title: str, model: lesion.Model, texts: list[str]) -> None:
    tokens = torch.tensor([model.tokenizer.encode(text) for text in texts])
    examples = [Example(row, tuple(ids)) for row, ids in enumerate(tokens.tolist())]
    print(f"\n{title}: {tokens.shape[0]} prompts × {tokens.shape[1]} tokens", flush=True)

    # A shared machine drifts, so lesion is timed again before each of the others.
    sweeps, searches, rates, others = [], [], [], {}
    for name, make in OTHERS.items():
        rates.append(multiply_rates())
        seconds, energies = timed(lambda: exact_sweep(model, examples))
        sweeps.append(seconds)
        searches.append(
            timed(lambda: lesion.find_backups(model, texts, primary=PRIMARY, holdout=0, progress=False))[0]
        )
        others[name] = sample_sweep(make, tokens)
    with mock.patch.object(kernels, "onednn_works", return_value=False):
        without, _ = timed(lambda: exact_sweep(model, examples))
    ours, search = np.median(sweeps), np.median(searches)
    print(f"  lesion: sweep {ours:.1f} s {np.round(sweeps, 1)}, {without:.1f} s without oneDNN")
    print(f"  lesion: default search {search:.1f} s {np.round(searches, 1)}")
    reached = sweep_gflop(model, examples) / ours
    for library in rates[0]:
        best = max(rate[library] for rate in rates)
        print(f"  {reached:.0f} GFLOP/s is {reached / best:.0%} of {library}'s best, {best:.0f}")

    expected = energies[[model.heads.index(head) for head in SAMPLE]]
    for name, (each, found) in others.items():
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
        one, two = each * len(model.heads), 2 * each * (len(model.heads) - len(PRIMARY))
        print(
            f"  {name}: sweep {one:.0f} s = {one / ours:.1f}× ({one / without:.1f}× without oneDNN), "
            f"two sweeps {two:.0f} s = {two / search:.1f}× the search, "
            f"largest difference {abs(found - expected).max():.1e}",
            flush=True,
        )


def long_prompts(model: lesion.Model, count: int = 8, length: int = 200) -> list[str]:
    """Random whole words, one token each, with no first word in common."""
    words = [model.tokenizer.decode([token]) for token in range(1000, 10000)]
    words = [word for word in words if word[0] == " " and word[1:].isalpha()]
    return ["".join(row) for row in np.random.default_rng(0).choice(words, (count, length), replace=False)]


def main() -> None:
    packages = ("torch", "transformers", "transformer-lens", "nnsight")
    print(platform.machine(), f"{torch.get_num_threads()} threads,", *(f"{p} {version(p)}" for p in packages))
    model = lesion.load(NAME)
    compare(
        "IOI", model, [prompt.text for prompt in task_prompts("ioi-coax", 15, model.tokenizer.encode).prompts]
    )
    compare("No shared prefix", model, long_prompts(model))


if __name__ == "__main__":
    main()
