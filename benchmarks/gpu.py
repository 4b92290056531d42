"""Time head sweeps and edge scores on a GPU beside hand-written loops. Weights are random: nothing downloads.

.venv/bin/python benchmarks/gpu.py [NAME ...]

lesion runs whole, set-up included. Loops over heads are timed on two heads a layer, and scaled up.
Each side is warmed up first, and the median of three runs counts. In float32 all must give the same numbers.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import edge_hooks
import numpy as np
import peers
import torch
from edges_quality import swapped
from speed import exact_sweep
from timing import timed
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import lesion
from lesion.data.prompts.tasks import ioi_coax
from lesion.data.tokens.examples import Example
from lesion.engine.edges import measure
from lesion.engine.edges.selfcheck import wired

_llama = partial(LlamaConfig, vocab_size=128_256, num_attention_heads=32, num_key_value_heads=8)
LLAMA_1B = _llama(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, tie_word_embeddings=True)
LLAMA_8B = _llama(hidden_size=4096, intermediate_size=14_336, num_hidden_layers=32)
MODELS = {
    "1b-float32": (LLAMA_1B, torch.float32),
    "1b-bfloat16": (LLAMA_1B, torch.bfloat16),
    "8b-bfloat16": (LLAMA_8B, torch.bfloat16),
}
PROMPTS, STEPS = swapped(ioi_coax(15, lambda _: (0,))), 5
# The loop over edges holds a stream for every reader. In 80 GB, the 8B model has room for this many prompts.
LOOP_BATCH = 16


def word_tokenizer() -> PreTrainedTokenizerFast:
    """It cuts the prompts where GPT-2's does, into 14 tokens."""
    core = Tokenizer(models.WordLevel(unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.train_from_iterator([p.text for p in PROMPTS], trainers.WordLevelTrainer(special_tokens=["?"]))
    return PreTrainedTokenizerFast(tokenizer_object=core)


def random_model(name: str, device: str) -> lesion.Model:
    config, dtype = MODELS[name]
    torch.manual_seed(0)
    with torch.device(device):
        network = AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    return lesion.wrap(network, word_tokenizer())


def tokens_of(model: lesion.Model, texts: list[str]) -> torch.Tensor:
    return torch.tensor([model.tokenizer.encode(text) for text in texts], device=model.device)


def head_sweep(model: lesion.Model, count: int, repeats: int) -> Iterator[float]:
    """Seconds for lesion, a careful loop and plain hooks. Then the median relative gap in energies."""
    tokens = tokens_of(model, [prompt.text for prompt in PROMPTS[:count]])
    examples = [Example(number, tuple(ids)) for number, ids in enumerate(tokens.tolist())]
    heads, half = model.heads, model.n_heads // 2
    exact_sweep(model, examples, heads[-model.n_heads :])
    seconds, expected = timed(lambda: exact_sweep(model, examples, heads), repeats)
    yield seconds
    for make in (peers.resuming_hooks, peers.plain_hooks):
        runs = [peers.time_heads(partial(make, model, tokens), heads[::half]) for _ in range(repeats)]
        if model.dtype == torch.float32:
            np.testing.assert_allclose(runs[0][1], expected[::half], rtol=1e-2, atol=1e-7)
        yield median(each for each, _ in runs) * len(heads)
    yield float(np.median(np.abs(expected[::half].mean(1) / runs[0][1].mean(1) - 1)))


def edge_scores(model: lesion.Model, count: int, repeats: int) -> Iterator[float]:
    """Seconds for lesion and for the loop. Then the gap between their scores, as a share of their size."""
    texts = [(p.text, p.counterfactual, p.answers[0] + p.wrong_answers[0]) for p in PROMPTS[:count]]
    columns = [tokens_of(model, list(column)) for column in zip(*texts, strict=True)]
    examples = [
        Example(row, tuple(clean), ((right,),), ((wrong,),), donor=tuple(corrupt))
        for row, (clean, corrupt, (right, wrong)) in enumerate(
            zip(*(x.tolist() for x in columns), strict=True)
        )
    ]

    def ours(size: int) -> np.ndarray:
        with wired(model) as wiring:
            return measure.scores(wiring, examples[:size], [0] * size, STEPS)[0].mean

    def theirs(size: int) -> np.ndarray:
        batches = zip(*(column[:size].split(LOOP_BATCH) for column in columns), strict=True)
        return (
            (sum(edge_hooks.scores(model.hf_model, *batch, STEPS) for batch in batches) / size).cpu().numpy()
        )

    found = []
    for work in (ours, theirs):
        work(2)
        seconds, scores = timed(partial(work, count), repeats)
        found.append(scores)
        yield seconds
    yield (gap := float(np.linalg.norm(found[0] - found[1]) / np.linalg.norm(found[1])))
    assert gap < 1e-3 or model.dtype != torch.float32


JOBS: dict[str, Callable[..., Iterator[float]]] = {"Every head": head_sweep, "Every edge": edge_scores}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--prompts", nargs="+", type=int, default=[8, 96])
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(
        "| Job | Model | Prompts | lesion | A careful loop | Plain hooks | Values differ by |\n"
        + "|---" * 7
        + "|"
    )
    for name in given.names:
        model = random_model(name, "cuda")
        for title, job in JOBS.items():
            for count in given.prompts:
                ours, *others, gap = job(model, count, given.repeats)
                cells = [*(f"{seconds:.2f} s ({seconds / ours:.1f}×)" for seconds in others), ""][:2]
                print(
                    f"| {title} | {name} | {count} | {ours:.2f} s | {' | '.join(cells)} | {gap:.0e} |",
                    flush=True,
                )
        del model


if __name__ == "__main__":
    main()
