"""Choose the layer and the position, on the prompts that are not held out."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from lesion.engine.forward.runner import Runner
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.directions import fitting
from lesion.methods.directions.classes import CONTRAST, REPLY, Classes
from lesion.methods.directions.fitting import SiteValues
from lesion.methods.directions.options import DAS, MEAN, DirectionOptions, read_site
from lesion.methods.directions.steering import Cost
from lesion.methods.directions.swaps import Swaps
from lesion.units import Kind, Place, Target, spell_place

_SWAPS, _TEXTS, _TOKENS, _WINDOWS = 32, 192, 512, 2
_AS_GOOD, _SOME = 0.05, 0.1


def candidates(model: Model, classes: Classes, options: DirectionOptions) -> list[Target]:
    named = options.given.site if options.given else read_site(options.site or Kind.RESID_POST.word)
    if isinstance(named, Target):
        layers = [named]
    else:
        numbers = [point.layer for point in model.points(named)]
        # In the last layers a vector only pushes tokens (Arditi et al., 2024).
        numbers = numbers[: -(-4 * len(numbers) // 5)] if classes.mode == CONTRAST else numbers
        layers = [Target(layer, named) for layer in options.layers or numbers]
    places = [(REPLY,)] if classes.mode == CONTRAST else options.at or _places(classes, options)
    for site in layers:
        model.check_target(site)
    for place in places if classes.mode != CONTRAST else ():
        classes.dataset.check_place(place)
        if (short := min(classes.texts, key=lambda text: len(text.context))) and any(
            isinstance(part, int) and not -len(short.context) <= part < len(short.context)
            for part in place or ()
        ):
            raise LesionError(
                f"A counterfactual has only {len(short.context)} tokens, so no {spell_place(place)}."
            )
    return [replace(site, at=place) for site in layers for place in places]


def _places(classes: Classes, options: DirectionOptions) -> list[Place]:
    if options.given and options.given.at and options.given.at != [(-1, "continuation")]:
        return options.given.at
    ends: list[Place] = [(-1,), *((f"{name}.last",) for name, _ in classes.texts[0].spans)]
    distinct = {tuple(text.positions(end)[0] for text in classes.texts): end for end in reversed(ends)}
    return [distinct[positions] for positions in sorted(distinct, key=sum)]


def choose(
    runner: Runner, classes: Classes, sites: list[Target], swaps: Swaps, cost: Cost, options: DirectionOptions
) -> tuple[Target, pd.DataFrame | None]:
    """The best site, and each one's effect. The means stand in for DAS, which is too slow for all."""
    if len(sites) == 1:
        return sites[0], None
    contrast, progress = classes.mode == CONTRAST, options.progress
    # Long answers cost more, and each says more.
    lengths = np.cumsum([1 + sum(map(len, example.stems)) for example in swaps.examples])
    swaps = swaps.first(min(max(int((lengths <= _TOKENS).sum()), _SWAPS // 4), _SWAPS))
    fitted = classes.side(held=False)
    firsts = fitted[np.unique(classes.levels[fitted], return_index=True)[1]]
    texts = np.unique(np.concatenate([fitted[:_TEXTS], firsts, swaps.bases, swaps.donors]))
    read = fitting.read_values(runner, classes, sites, texts, progress.at("Reading the activations"))
    method, rank = MEAN if options.method == DAS else options.method, len(classes.names) - 1
    bases = [
        np.linalg.qr(options.given.rows(own.values.shape[1]).T)[0]
        if options.given
        else own.fit(method, rank, swaps)
        for own in read
    ]
    if contrast:
        vectors = [own.vectors(basis)[-1] for own, basis in zip(read, bases, strict=True)]
        arms = [
            own.edits(swaps, np.tile(sign * vector, (len(swaps), 1)), steering=True)
            for own, vector in zip(read, vectors, strict=True)
            for sign in (1, -1)
        ]
    else:
        arms = [
            own.edits(swaps, own.differences(swaps) @ x @ x.T) for own, x in zip(read, bases, strict=True)
        ]
    metric = fitting.measure(runner, swaps, arms, progress.at("Trying each site")).metric.mean(1)
    table = pd.DataFrame(
        {"layer": [site.layer for site in sites], "position": [spell_place(x.at) for x in sites]}
    )
    if contrast:
        table["effect"] = (metric[::2] - metric[1::2]) / 2
        table["kl"] = cost.of(list(zip(sites, vectors, strict=True)), _WINDOWS).mean(1)
        # The effect grows with the strength and the KL with its square, so this compares them at equal cost.
        best = int((table["effect"] / np.sqrt(table["kl"].clip(lower=1e-3))).argmax())
    else:
        table["effect"] = shares = (metric - swaps.before.mean()) / swaps.whole.mean()
        table["separation"] = [_separation(own) for own in read]
        # Where no swap does anything, the largest effect is only noise.
        scores = shares if shares.max() > _SOME else table["separation"].to_numpy()
        best = int(np.argmax(scores >= min(scores.max(), 1) * (1 - _AS_GOOD)))
    return sites[best], table.assign(chosen=table.index == best)


def _separation(site: SiteValues) -> float:
    """The share of the texts that lie nearest to their own class's mean, once they are left out of it."""
    values, levels = site.values[site.fitted], site.classes.levels[site.fitted]
    distances, sizes = cdist(values, site.means), np.bincount(levels)[levels]
    distances[range(len(levels)), levels] *= sizes / np.maximum(sizes - 1, 1e-9)
    return float((distances.argmin(1) == levels).mean())
