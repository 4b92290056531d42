"""Whether two models' spectra differ by more than another sample of the text would make them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lesion.engine.forward.runner import running
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.spectrum import transitions
from lesion.methods.spectrum.layer import discs
from lesion.methods.spectrum.lifting import Values
from lesion.methods.spectrum.measuring import Builder, Measured, measure
from lesion.methods.spectrum.observables import Observables
from lesion.methods.spectrum.request import CONTROLS, Request
from lesion.methods.spectrum.text import Text
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.koopman import modes
from lesion.stats.koopman.halves import Halves, noise_floor
from lesion.stats.koopman.matching import eigenvalues, matched
from lesion.units import HookPoint, Kind

# Copies' embeddings correlate near 1, and those of models trained apart near 0.
_SAME_COORDINATES = 0.5
_PROBE_WINDOWS = 4
_SAME_INPUT = 1e-5


@dataclass(frozen=True)
class Side:
    """What a comparison needs of one model's layer."""

    layer: int
    observables: Observables
    halves: Mapping[str, Halves]
    inputs: Values
    outputs: Values
    redrawn: Mapping[str, float]
    """For each convention, the distance to the spectrum under a second draw of the observables, or 0."""

    @classmethod
    def of(cls, draws: Sequence[Measured], halves: Mapping[str, Halves]) -> "Side":
        redrawn = dict.fromkeys(CONTROLS, 0.0)
        for other in draws[1:]:
            fit = other.sample.fit()
            redrawn = {name: distance(halves[name].whole, fit.transition(name)) for name in CONTROLS}
        own = draws[0]
        return cls(own.frame.layer, own.frame.observables, halves, own.inputs.values, own.outputs, redrawn)

    def eigenvalues(self, control: str) -> pd.DataFrame:
        return discs(self.layer, modes.decompose(self.halves[control].whole)[0], self.halves[control])


def distance(first: Floats, second: Floats) -> float:
    """The mean distance between two matrices' matched eigenvalues."""
    return float(matched(eigenvalues(first), eigenvalues(second)).mean())


def why_unrelated(model: Model, other: Model, text: Text) -> str | None:
    """None for a copy, whose residual stream has the same coordinates, so that observables can be shared."""
    if (model.n_layers, model.anatomy.width) != (other.n_layers, other.anatomy.width):
        return "they differ in depth or width"
    windows = [*text.calibration, *(window for block in text.blocks for window in block)]
    used = sorted({token for window in windows for token in window})
    spellings = [own.tokenizer.convert_ids_to_tokens(used) for own in (model, other)]
    # A fine-tuned copy may add tokens of its own. Padding rows of the embedding have no spelling.
    if used[-1] >= other.anatomy.vocabulary or any(a and a != b for a, b in zip(*spellings, strict=True)):
        return "their tokenizers differ"
    point, embedded = HookPoint(0, Kind.RESID_PRE), []
    for own in (model, other):
        with running(own) as runner:
            values = transitions.read(runner, windows[:_PROBE_WINDOWS], [point])[point]
        embedded.append((values - values.mean(0)).astype(float))
    first, second = embedded
    alike = np.vdot(first, second) >= _SAME_COORDINATES * np.linalg.norm(first) * np.linalg.norm(second)
    return None if alike else "their embeddings are unrelated"


def check_sizes(ours: int, theirs: int) -> None:
    """With eigenvalues to spare on one side, each of the other's finds too close a match."""
    if ours != theirs:
        raise LesionError(
            f"The two models have {ours} and {theirs} independent observables, so their spectra cannot be "
            f"matched. Use --size {min(ours, theirs)}."
        )


def judge(
    first: Mapping[str, Halves], second: Mapping[str, Halves], n_layers: int
) -> dict[str, tuple[float, float]]:
    """For each convention, the distance and its floor, which allows for all layers and conventions."""
    return {
        name: (
            distance(first[name].whole, second[name].whole),
            noise_floor(first[name], second[name], n_layers * len(CONTROLS)),
        )
        for name in CONTROLS
    }


def _row(first: Side, second: Side, n_layers: int, *, related: bool) -> dict[str, Any]:
    """Of the table `comparison`. Its first columns are those of the convention further over its floor."""
    check_sizes(first.observables.size, second.observables.size)
    found = judge(first.halves, second.halves, n_layers)
    redrawn = {name: max(first.redrawn[name], second.redrawn[name]) for name in CONTROLS}
    floors = {name: max(found[name][1], redrawn[name]) for name in CONTROLS}
    control = max(CONTROLS, key=lambda name: found[name][0] / floors[name])
    apart, floor = found[control][0], floors[control]

    def moved(ours: Values, theirs: Values) -> float:
        return (
            float(np.linalg.norm(theirs - ours) / np.linalg.norm(ours - ours.mean(0))) if related else np.nan
        )

    own = {
        "layer": first.layer,
        "distance": apart,
        "floor": floor,
        "differs": apart > floor if related else np.nan,
        "ratio": apart / floor,
        "control": control,
        "other_layer": second.layer,
        "activation_distance": moved(first.outputs, second.outputs),
        "input_distance": moved(first.inputs, second.inputs),
    }
    for name in CONTROLS:
        own |= {f"distance_{name}": found[name][0], f"floor_{name}": found[name][1]}
        own[f"redrawn_{name}"] = np.nan if related else redrawn[name]
    return own


def compare(
    other: Model,
    text: Text,
    paired: Sequence[tuple[Side, int]],
    builders: Sequence[Builder] | None,
    request: Request,
    progress: Progress,
) -> dict[str, pd.DataFrame]:
    """`paired` gives each of our layers one of the other's. A copy has no builders, and shares ours."""
    shared = {place: side.observables for side, place in paired}
    own, rows, spectra = builders or [lambda layer, _: shared[layer]], [], []
    for draws in measure(other, text, sorted(shared), own, request, progress):
        theirs = Side.of(draws, Halves.of(draws[0].sample, CONTROLS))
        spectra.append(theirs.eigenvalues(request.control))
        ours = [side for side, place in paired if place == theirs.layer]
        rows += [_row(side, theirs, len(paired), related=not builders) for side in ours]
    return {"comparison": pd.DataFrame(rows), "other_eigenvalues": pd.concat(spectra, ignore_index=True)}


def summarise(table: pd.DataFrame, other: Model, unrelated: str | None) -> dict[str, Any]:
    differing = table[table["differs"].eq(True)]
    return {
        "model": other.name,
        "related": unrelated is None,
        "why_unrelated": unrelated,
        "differing_layers": None if unrelated else differing["layer"].tolist(),
        "inheriting_layers": None
        if unrelated
        else differing["layer"][differing["input_distance"] > _SAME_INPUT].tolist(),
        "ranking": table.sort_values("ratio", ascending=False, kind="stable")["layer"].tolist(),
        "distance": float(table[[f"distance_{name}" for name in CONTROLS]].to_numpy().mean()),
        "ratio": float(table["ratio"].mean()),
        "largest_ratio": float(table["ratio"].max()),
    }
