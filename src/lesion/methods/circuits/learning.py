"""Rank edges given the circuit so far: train one soft mask that must work at every size.

Each edge has a weight, which starts at the log of its absolute attribution. A mask of size n is a sigmoid of
the weights, shifted to sum to n. Every step takes other sizes, so the weights become a single ranking.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from lesion.data.tokens.examples import Example
from lesion.engine.edges import measure
from lesion.engine.edges.wiring import Wiring
from lesion.methods.common.dataset import check_finite
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.seeds import stream

DRAFT_STEPS, STEPS = 16, 48
"""For each half of the prompts, and then for all of them from the mean of those two."""
_PROMPTS, _SIZES = 8, 2
"""In one step."""
_RATE, _WARM, _COLD, _EPS = 0.15, 0.6, 0.2, 1e-4
_GOLDEN = (5**0.5 - 1) / 2


def sizes(n_edges: int, wanted: int | None) -> tuple[float, float]:
    """The range of sizes to train at."""
    least, most = (wanted / 4, 4 * wanted) if wanted else (n_edges / 1000, n_edges / 8)
    return min(max(least, 1), 32, n_edges / 4), min(max(most, 256), n_edges / 2)


def start(scores: Floats) -> Floats:
    weights: Floats = np.log(np.abs(scores) + 1e-7 * np.abs(scores).max() + 1e-30)
    return weights


def _soft(weights: Floats, size: float, temperature: float) -> Floats:
    ends = weights.min() - 30, weights.max() + 30
    shift = brentq(lambda shift: expit((weights - shift) / temperature).sum() - size, *ends, xtol=1e-3)
    mask: Floats = expit((weights - shift) / temperature)
    # Subnormal numbers would slow every product down.
    return mask * (mask > 1e-8)


def learn(
    wiring: Wiring,
    examples: Sequence[Example],
    start: Floats,
    *,
    sizes: tuple[float, float],
    weight: float,
    steps: int,
    seed: int,
    progress: Progress,
) -> Floats:
    """[writers, readers] weights, trained by Adam between these two sizes.

    The loss is the log of the KL plus `weight` times the metric's squared error. With the KL alone, a mask
    learns what the prompt is about and neglects the task.
    """
    real, weights = wiring.graph.real, start[wiring.graph.real]
    momentum, spread = np.zeros_like(weights), np.zeros_like(weights)
    rng, queue = stream(seed, f"mask of {steps} steps", examples[0].row), list[Example]()
    for step in progress.track(range(steps), steps):
        queue = queue or [examples[index] for index in rng.permutation(len(examples))]
        batch, queue = queue[:_PROMPTS], queue[_PROMPTS:]
        temperature = _WARM * (_COLD / _WARM) ** (step / steps)
        places = (step * _GOLDEN + np.arange(_SIZES)) / _SIZES % 1
        soft = [_soft(weights, sizes[0] * (sizes[1] / sizes[0]) ** place, temperature) for place in places]
        masks = np.zeros((_SIZES, *real.shape), np.float32)
        masks[:, real] = soft
        divergences, slopes = measure.divergence_slopes(wiring, batch, list(masks), weight)
        check_finite(slopes)
        gradient = np.zeros_like(weights)
        for mask, divergence, slope in zip(soft, divergences, slopes[:, real], strict=True):
            # Raising one edge lowers the others, since the size is fixed.
            give = mask * (1 - mask) + 1e-30
            gradient += give * (slope - np.average(slope, weights=give)) / (divergence + 1e-4 * len(batch))
        momentum += 0.2 * (gradient - momentum)
        spread += 0.05 * (gradient**2 - spread)
        unbiased = math.sqrt(1 - 0.95 ** (step + 1)) / (1 - 0.8 ** (step + 1))
        weights -= _RATE * min(1, 2 - 2 * step / steps) * unbiased * momentum / (np.sqrt(spread) + _EPS)
    found = np.zeros(real.shape)
    found[real] = weights
    return found
