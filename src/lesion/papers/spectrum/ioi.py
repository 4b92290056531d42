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
from lesion.papers.protocol import Run
from lesion.results.result import Result
from lesion.stats.bootstrap import Bootstrap, Floats
from lesion.stats.seeds import stream

_DIRECTIONS = 8
# Its prompts are equally long.
_TASK = "ioi-coax"


def measure(run: Run, model: Model, result: Result) -> None:
    layers, sites = result.summary["layers"], [f"{layer}.resid_pre" for layer in range(model.n_layers)]
    captured = lesion.capture(model, task=_TASK, units=sites, seed=run.seed)
    streams = [torch.stack(captured[site])[:, 1:] for site in sites]
    later = "+".join(str(place + 1) for place in range(streams[0].shape[1]))
    bases = {layer: _bases(lesion.Koopman(result, layer), run.seed) for layer in layers}

    def metric(*edits: lesion.Edit) -> Floats:
        return (
            lesion.run(model, task=_TASK, edits=edits, keep_logits=False, seed=run.seed)
            .metric.double()
            .numpy()
        )

    intact = metric()
    bootstrap, lost = Bootstrap(range(len(intact)), run.seed), dict[str, Floats]()

    def log_share(key: str, values: Floats) -> None:
        shares = bootstrap.means(values) / bootstrap.means(intact)
        run.log.add(key, run.seed, values.mean() / intact.mean(), *bootstrap.interval(shares))

    for layer in layers:
        for name, basis in bases[layer].items():
            ablate = partial(_ablated, torch.from_numpy(basis).float(), streams[layer].mean((0, 1)))
            own = intact - metric(lesion.Edit.apply(f"{sites[layer]}@{later}", ablate))
            log_share(f"ioi layer {layer} {name} removed", own)
            lost[name] = lost.get(name, 0) + own / len(layers)
    for name, own in lost.items():
        log_share(f"ioi {name} removed", own)
    log_share("ioi modes over random", lost["modes"] - lost["random"])

    first, leads = layers[0], []
    for layer in (first + 1, model.n_layers - 1):
        scores = {
            name: _explained(streams[first], basis, streams[layer]) for name, basis in bases[first].items()
        }
        leads.append(scores["components"] - scores["modes"])
        for name, score in scores.items():
            run.log.add(f"ioi {name} of layer {first} explain layer {layer}", run.seed, score)
    run.log.add("ioi lead shrinks", run.seed, np.divide(leads[0], leads[1]))


def _bases(system: lesion.Koopman, seed: int) -> dict[str, Floats]:
    """Orthonormal [width, 8] each. A conjugate pair gives its real and imaginary parts."""
    modes = np.where(system.eigenvalues.imag < 0, system.modes.imag, system.modes.real)
    random = stream(seed, "random directions", system.layer).normal(size=modes.shape)
    spans = {"components": system.components, "modes": modes, "random": random}
    return {name: np.linalg.qr(own[:, :_DIRECTIONS])[0] for name, own in spans.items()}


def _ablated(basis: Tensor, mean: Tensor, values: Tensor) -> Tensor:
    return values - (values - mean.to(values)) @ basis.to(values) @ basis.to(values).T


def _explained(source: Tensor, basis: Floats, target: Tensor) -> float:
    """R² of a later stream from the coordinates along the basis, on the half of the prompts not fitted."""
    (x, new_x), (y, new_y) = (
        [half.flatten(0, 1).float().numpy() for half in own.chunk(2)] for own in (source, target)
    )
    predicted = LinearRegression().fit(x @ basis, y).predict(new_x @ basis)
    return float(r2_score(new_y, predicted, multioutput="variance_weighted"))
