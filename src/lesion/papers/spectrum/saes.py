"""SAE codes as observables, and the invariance penalty."""

import math
from functools import partial

import numpy as np
from torch.nn.functional import normalize

from lesion import fit_spectrum, train_dictionary
from lesion.data.corpus.corpus import Corpus
from lesion.dictionaries.files import open_dictionary
from lesion.engine.model.model import Model
from lesion.papers.run import Reproduction

_LAYER = 8
_TOKENS, _WINDOWS = 100_000, 256


def measure(run: Reproduction, model: Model, text: Corpus) -> None:
    """The SAEs are the trainer's default, which for GPT-2 is the paper's: TopK, 32 of 3,072."""
    scale = 10 if run.full else 1
    fit = partial(fit_spectrum, model, text, layers=_LAYER, windows=_WINDOWS * scale, **run.keywords)
    site = f"{_LAYER}.resid_pre"
    train = partial(train_dictionary, model, text, site=site, tokens=_TOKENS * scale, **run.keywords)
    spectral, found = fit().summary["residual"], []
    run.log.add("spectral residual", spectral)
    for weight in (0, 1):
        first, second = (train(invariance=weight, seed=seed) for seed in (run.seed, run.seed + 1))
        result = fit(dictionary=first, select="firing-rate")
        by_variance = fit(dictionary=first, select="variance").summary["residual"]
        if not weight:
            run.log.add("firing-rate residual ratio", result.summary["residual"] / spectral)
            run.log.add("variance residual ratio", by_variance / spectral)
        ours, theirs = (normalize(open_dictionary(sae).dictionary.decoder) for sae in (first, second))
        found.append(
            {
                "residual": result.summary["residual"],
                "residual by variance": by_variance,
                "split-half distance": result.tables["convergence"]["mean"].iloc[-1],
                "unexplained variance": np.mean([sae.summary["fvu"] for sae in (first, second)]),
                "cosine between seeds": float((ours @ theirs.T).amax(1).mean()),
            }
        )
        for name, value in found[-1].items():
            run.log.add(f"penalty {weight} {name}", value)
    for name, before in found[0].items():
        run.log.add(f"penalty {name} change", found[1][name] / before - 1 if before else math.nan)
