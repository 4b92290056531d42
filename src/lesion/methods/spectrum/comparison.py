"""Whether two models' spectra differ by more than another sample of the text would make them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lesion.dictionaries.codes import Values
from lesion.dictionaries.site_values import read_site
from lesion.engine.forward.runner import running
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.common.part import PartialResult
from lesion.methods.spectrum.layer import discs
from lesion.methods.spectrum.moments import BuildObservables, MeasuredLayer, measure
from lesion.methods.spectrum.options import CONTROLS, SpectrumOptions
from lesion.methods.spectrum.text import BlockedText, split_text, tokens_needed
from lesion.sites import Site
from lesion.stats.bootstrap import Floats
from lesion.stats.koopman import modes
from lesion.stats.koopman.halves import Halves, noise_floor
from lesion.stats.koopman.matching import eigenvalues, matched
from lesion.units import HookPoint, Kind

# Copies' embeddings correlate near 1, and those of models trained apart near 0.
_SAME_COORDINATES = 0.5
_PROBE_WINDOWS = 4
_SAME_INPUT = 1e-5


class ComparedLayer:
    """What a comparison needs of one model's layer. The sums are too large to keep."""

    def __init__(self, draws: Sequence[MeasuredLayer]) -> None:
        first = draws[0]
        self.layer, self.observables = first.layer, first.observables
        self.inputs, self.outputs = first.inputs.values, first.outputs.values
        self.halves, self.redrawn = Halves.of(first.moments, CONTROLS), dict.fromkeys(CONTROLS, 0.0)
        """For each convention. The second is the distance under another draw of the observables, or 0."""
        for fit in (other.moments.fit() for other in draws[1:]):
            self.redrawn = {
                name: distance(self.halves[name].whole, fit.transition(name)) for name in CONTROLS
            }


class Comparison:
    """With the model of `--compare`. A copy shares the first model's windows and observables."""

    def __init__(self, model: Model, other: Model, text: BlockedText, options: SpectrumOptions) -> None:
        """`text` is that of `model`."""
        self._model, self._other, self._text, self._options = model, other, text, options
        self.why_unrelated = cause = _why_unrelated(model, other, text)
        if cause is None:
            return
        if options.opened:
            raise LesionError(f"The two models cannot share an SAE, since {cause}. Leave out --dictionary.")
        try:
            corpus = options.corpora.get("text") or text.decoded(model)
            self._text = split_text(other, corpus, text.length, options)
        except LesionError as error:
            raise LesionError(
                f"{other.name} cannot be fitted. {error} Both models read --text and --windows."
            ) from None
        if options.dictionary == "random":
            _check_sizes(min(options.size, model.anatomy.width), min(options.size, other.anatomy.width))

    def run(self, layers: Sequence[ComparedLayer], builders: Sequence[BuildObservables]) -> PartialResult:
        """`layers` are the first model's. Its `builders` serve only an unrelated model."""
        other, text, related = self._other, self._text, self.why_unrelated is None
        paired = [(at_same_depth(ours.layer, self._model, other), ours) for ours in layers]
        builders = [lambda layer, _: dict(paired)[layer].observables] if related else builders
        rows, spectra = [], []
        for theirs in map(ComparedLayer, measure(other, text, sorted(dict(paired)), builders, self._options)):
            halves = theirs.halves[self._options.control]
            spectra.append(discs(theirs.layer, modes.decompose(halves.whole)[0], halves))
            rows += [_row(ours, theirs, len(paired), related) for at, ours in paired if at == theirs.layer]
        table, needed = pd.DataFrame(rows), tokens_needed(other, max(map(len, spectra)))
        short = f"There is too little text for {other.name}: it has {text.n_tokens:,} tokens, and needs"
        return PartialResult(
            {"comparison": _summarise(table, other, self.why_unrelated)},
            {"comparison": table, "other_eigenvalues": pd.concat(spectra, ignore_index=True)},
            [f"{short} {needed:,}."] * (not related and text.n_tokens < needed),
        )


def at_same_depth(layer: int, model: Model, other: Model) -> int:
    return layer * other.n_layers // model.n_layers


def distance(first: Floats, second: Floats) -> float:
    """The mean distance between two matrices' matched eigenvalues."""
    return float(matched(eigenvalues(first), eigenvalues(second)).mean())


def _why_unrelated(model: Model, other: Model, text: BlockedText) -> str | None:
    """None for a copy, whose residual stream has the same coordinates, so that observables can be shared."""
    if (model.n_layers, model.anatomy.width) != (other.n_layers, other.anatomy.width):
        return "they differ in depth or width"
    used = sorted({token for window in text.windows for token in window})
    spellings = [either.tokenizer.convert_ids_to_tokens(used) for either in (model, other)]
    # A fine-tuned copy may add tokens. Padding rows of the embedding have no spelling.
    if used[-1] >= other.anatomy.vocabulary or any(a and a != b for a, b in zip(*spellings, strict=True)):
        return "their tokenizers differ"
    site, embedded = Site(HookPoint(0, Kind.RESID_PRE)), []
    for either in (model, other):
        with running(either) as runner:
            values = read_site(runner, site, text.windows[:_PROBE_WINDOWS])[0].numpy()
        embedded.append((values - values.mean(0)).astype(float))
    first, second = embedded
    alike = np.vdot(first, second) >= _SAME_COORDINATES * np.linalg.norm(first) * np.linalg.norm(second)
    return None if alike else "their embeddings are unrelated"


def _check_sizes(ours: int, theirs: int) -> None:
    """If one model had more eigenvalues, the other's would each find too close a match."""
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


def _row(first: ComparedLayer, second: ComparedLayer, n_layers: int, related: bool) -> dict[str, Any]:
    """Of the table `comparison`. Its first columns are those of the convention further over its floor."""
    _check_sizes(first.observables.size, second.observables.size)
    found = judge(first.halves, second.halves, n_layers)
    redrawn = {name: max(first.redrawn[name], second.redrawn[name]) for name in CONTROLS}
    floors = {name: max(found[name][1], redrawn[name]) for name in CONTROLS}
    control = max(CONTROLS, key=lambda name: found[name][0] / floors[name])
    apart, floor = found[control][0], floors[control]

    row = {
        "layer": first.layer,
        "distance": apart,
        "floor": floor,
        "differs": apart > floor if related else np.nan,
        "ratio": apart / floor,
        "control": control,
        "other_layer": second.layer,
        "activation_distance": _moved(first.outputs, second.outputs) if related else np.nan,
        "input_distance": _moved(first.inputs, second.inputs) if related else np.nan,
    }
    for name in CONTROLS:
        row |= {f"distance_{name}": found[name][0], f"floor_{name}": found[name][1]}
        row[f"redrawn_{name}"] = np.nan if related else redrawn[name]
    return row


def _moved(ours: Values, theirs: Values) -> float:
    return float(np.linalg.norm(theirs - ours) / np.linalg.norm(ours - ours.mean(0)))


def _summarise(table: pd.DataFrame, other: Model, unrelated: str | None) -> dict[str, Any]:
    differing = table[table["differs"].eq(True)]
    inheriting = differing[differing["input_distance"] > _SAME_INPUT]
    return {
        "model": other.name,
        "related": unrelated is None,
        "why_unrelated": unrelated,
        "differing_layers": None if unrelated else differing["layer"].tolist(),
        "inheriting_layers": None if unrelated else inheriting["layer"].tolist(),
        "ranking": table.sort_values("ratio", ascending=False, kind="stable")["layer"].tolist(),
        "distance": float(table[[f"distance_{name}" for name in CONTROLS]].to_numpy().mean()),
        "ratio": float(table["ratio"].mean()),
        "largest_ratio": float(table["ratio"].max()),
    }
