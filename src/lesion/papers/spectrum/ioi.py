"""Modes against principal components, as directions to ablate and to predict from.

The choices are ours: the modes of largest modulus, the fitted text's components, every token but the first,
and the mean over the fitted layers.
"""

from functools import partial

import numpy as np
import torch
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from torch import Tensor

import lesion
from lesion.engine.model.model import Model
from lesion.papers.claims import Log
from lesion.papers.run import Reproduction
from lesion.results.result import Result
from lesion.stats.bootstrap import Bootstrap, Floats
from lesion.stats.koopman.estimate import principal
from lesion.stats.seeds import stream

_DIRECTIONS = 8
# Its prompts are equally long.
_TASK = "ioi-coax"


def measure(run: Reproduction, model: Model, result: Result) -> None:
    sites = [f"{layer}.resid_pre" for layer in range(model.n_layers)]
    captured = lesion.capture(model, task=_TASK, units=sites, seed=run.seed)
    streams = [torch.stack(captured[site])[:, 1:] for site in sites]  # Each [prompts, tokens, width].
    bases = {layer: _bases(lesion.Koopman(result, layer), run.seed) for layer in result.summary["layers"]}
    for layer, own in bases.items():
        rows = streams[layer].flatten(0, 1).double().numpy()
        own["components of the prompts"] = principal(np.cov(rows.T), 0)[1][:, :_DIRECTIONS]
    _ablate(run.log.under("ioi"), model, streams, bases)
    _predict(run.log.under("ioi"), streams, *next(iter(bases.items())))


def _ablate(log: Log, model: Model, streams: list[Tensor], bases: dict[int, dict[str, Floats]]) -> None:
    """The share of the logit difference that is lost when a layer's stream is held at its mean in a basis."""

    def metric(*edits: lesion.Edit) -> Floats:
        output = lesion.run(model, task=_TASK, edits=edits, keep_logits=False, seed=log.seed)
        return output.metric.double().numpy()

    intact, later = metric(), "+".join(str(place + 1) for place in range(streams[0].shape[1]))
    bootstrap, mean_lost = Bootstrap(range(len(intact)), log.seed), dict[str, Floats]()

    def log_share(key: str, values: Floats) -> None:
        shares = bootstrap.means(values) / bootstrap.means(intact)
        log.add(key, values.mean() / intact.mean(), *bootstrap.interval(shares))

    for layer in bases:
        for name, basis in bases[layer].items():
            ablate = partial(_ablated, torch.from_numpy(basis).float(), streams[layer].mean((0, 1)))
            lost = intact - metric(lesion.Edit.apply(f"{layer}.resid_pre@{later}", ablate))
            log_share(f"layer {layer} {name} removed", lost)
            mean_lost[name] = mean_lost.get(name, 0) + lost / len(bases)
    for name, lost in mean_lost.items():
        log_share(f"{name} removed", lost)
    log_share("modes over random", mean_lost["modes"] - mean_lost["random"])


def _predict(log: Log, streams: list[Tensor], first: int, bases: dict[str, Floats]) -> None:
    """How well the first fitted layer's bases predict the next layer's stream, and the last one's."""
    leads = []
    for layer in (first + 1, len(streams) - 1):
        scores = {name: _explained(streams[first], basis, streams[layer]) for name, basis in bases.items()}
        leads.append(scores["components"] - scores["modes"])
        for name, score in scores.items():
            log.add(f"{name} of layer {first} explain layer {layer}", score)
    log.add("lead shrinks", np.divide(leads[0], leads[1]))


def _bases(system: lesion.Koopman, seed: int) -> dict[str, Floats]:
    """Orthonormal [width, 8] each. A conjugate pair gives its real and imaginary parts."""
    modes = np.where(system.eigenvalues.imag < 0, system.modes.imag, system.modes.real)
    random = stream(seed, "random directions", system.layer).normal(size=modes.shape)
    spans = {"components": system.components, "modes": modes, "random": random}
    return {name: np.linalg.qr(span[:, :_DIRECTIONS])[0] for name, span in spans.items()}


def _ablated(basis: Tensor, mean: Tensor, values: Tensor) -> Tensor:
    return values - (values - mean.to(values)) @ basis.to(values) @ basis.to(values).T


def _explained(source: Tensor, basis: Floats, target: Tensor) -> float:
    """R² of a later stream from the coordinates along the basis, on the half of the prompts not fitted."""
    x, new_x = (half.flatten(0, 1).float().numpy() for half in source.chunk(2))
    y, new_y = (half.flatten(0, 1).float().numpy() for half in target.chunk(2))
    predicted = LinearRegression().fit(x @ basis, y).predict(new_x @ basis)
    return float(r2_score(new_y, predicted, multioutput="variance_weighted"))
