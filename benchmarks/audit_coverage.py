"""How often the interval of a share, made from a few prompts, holds its value on many.

.venv/bin/python benchmarks/audit_coverage.py tuning|held-out
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import lesion
from lesion.data.prompts.sources import PromptSet, task_prompts
from lesion.engine.forward.edits import INTACT
from lesion.engine.forward.runner import running
from lesion.methods.audit.verdicts import FEWEST
from lesion.methods.common.dataset import read_dataset
from lesion.methods.common.evaluator import Evaluator
from lesion.methods.common.options import PromptOptions
from lesion.stats.bootstrap import Bootstrap
from lesion.stats.estimate import ratios
from lesion.stats.outliers import far_out
from lesion.units import Kind, Target

GPT2, PYTHIA = "openai-community/gpt2", "EleutherAI/pythia-160m"
HALVES = {
    "tuning": [(GPT2, "ioi"), (PYTHIA, "agreement")],
    "held-out": [(PYTHIA, "ioi"), (GPT2, "agreement"), (GPT2, "greater-than")],
}
SIZES, SAMPLES = (8, 12, 16, 24, 32, 48, 64, 128), 500


def population(name: str, task: str) -> np.ndarray:
    """[7, prompts] the behaviour, and what is lost without and left with the 1, 4 and 24 leading heads."""
    if (path := Path(f"runs/audit-coverage/{name.split('/')[1]}-{task}.npy")).exists():
        return np.load(path)
    model = lesion.load(name)
    prompts = [own for seed in (10, 11) for own in task_prompts(task, seed, model.tokenizer.encode).prompts]
    dataset = read_dataset(model, PromptOptions(PromptSet(prompts))).split("resample")
    with running(model) as runner:
        replacement, heads = dataset.replacement(runner, ()), model.units(Kind.HEADS)
        slopes = Evaluator(runner, dataset.search[:16], replacement, 0).slopes(Kind.HEADS).mean(1)
        ranked = [heads[index] for index in np.argsort(slopes)]
        every = Evaluator(runner, dataset.search, replacement, 0)
        gone = [[Target(model.n_layers - 1, Kind.RESID_POST)]]
        gone += [ranked[:size] for size in (1, 4, 24)] + [ranked[size:] for size in (1, 4, 24)]
        intact, floor, *rest = every.measure([INTACT, *map(every.without, gone)]).metric
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, values := np.vstack([intact - floor, intact - rest[:3], rest[3:] - floor]))
    return values


def coverage(values: np.ndarray, n: int) -> np.ndarray:
    """[6] over samples of n prompts, less the odd ones. A sample with no scale gets no interval."""
    rng, true, hits = np.random.default_rng(n), values[1:].mean(1) / values[0].mean(), []
    for _ in range(SAMPLES):
        sample = values[:, rng.integers(values.shape[1], size=n)]
        if n > FEWEST:
            sample = sample[:, ~far_out(sample[0], np.abs(sample[0]).mean() / 4)]
        if (bootstrap := Bootstrap(range(sample.shape[1]), 0)).summarise(sample[0])[1] > 0:
            shares = zip(ratios(sample[1:], sample[0], bootstrap), true, strict=True)
            hits.append([share.low <= value <= share.high for share, value in shares])
    return np.mean(hits, 0)


if __name__ == "__main__":
    populations = [population(*each) for each in HALVES[sys.argv[1]]]
    table = pd.DataFrame({n: np.concatenate([coverage(each, n) for each in populations]) for n in SIZES})
    print((100 * table.agg(["mean", "min"])).round(1).to_string())
