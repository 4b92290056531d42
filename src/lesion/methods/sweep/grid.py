"""The units that a sweep covers, and the edits that test each."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lesion.data.tokens.examples import Example
from lesion.engine.forward.edits import CLEAN, INTACT, Edits, From, Replacement, UnitEdit, ablate
from lesion.engine.forward.passes import frozen_heads
from lesion.engine.forward.runner import Runner
from lesion.engine.measure.activity import live_features
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.common.dataset import Dataset
from lesion.methods.sweep.options import MIXABLE, SweepOptions
from lesion.units import UNITS, WHOLE, HookPoint, Kind, Place, Target, parse_target

MAX_UNITS = 1_000_000
_LAST = sys.maxsize
"""A swept unit's edit follows any other edit of the same values."""


@dataclass(frozen=True)
class Grid:
    points: list[HookPoint]
    places: list[Place]
    keys: list[Place]
    """For routes. Otherwise it is `[None]`."""
    units: list[Target]
    cells: list[int]
    """Each unit's place in a flattened [points, places, parts or keys] array."""


def _layers(model: Model, options: SweepOptions, kind: Kind, dataset: Dataset) -> list[int]:
    layers = options.layers or [point.layer for point in model.points(kind)]
    for target in (*(Target(layer, kind) for layer in layers), *(options.to or ())):
        model.check_target(target)
        dataset.check_target(target)
    if options.to:
        first, last = (pick(receiver.layer for receiver in options.to) for pick in (min, max))
        if first <= min(layers):
            raise LesionError(f"No path leads to layer {first}: a sender must be in an earlier layer.")
        layers = [layer for layer in layers if layer < last]
    if options.freeze_mlps or (options.to is not None and model.anatomy.hybrid):
        model.check_target(Target(0, Kind.MLP_OUT))
    return layers


def _listed(model: Model, options: SweepOptions, dataset: Dataset) -> Grid:
    """A unit that is named with a position keeps it. None is screened, so the cells only count them."""
    places, named = options.at or _each(dataset.search), list[Target]()
    for item in options.units.split(","):
        if kind := MIXABLE.get(item):
            parts = [None] if kind in WHOLE else range(model.n_heads)
            named += [
                Target(layer, kind, x) for layer in _layers(model, options, kind, dataset) for x in parts
            ]
        else:
            named.append(unit := parse_target(item))
            model.check_target(unit)
            if unit.layer not in _layers(model, options, unit.kind, dataset):
                raise LesionError(f"{unit} is not in --layers, or comes too late for --to. Leave it out.")
    units = [*dict.fromkeys(replace(unit, at=unit.at or place) for unit in named for place in places)]
    for unit in {(unit.at, unit.keys): unit for unit in units}.values():
        dataset.check_target(unit)
    points, places = sorted({unit.point for unit in units}), [*dict.fromkeys(unit.at for unit in units)]
    return Grid(points, places, [None], units, [*range(len(units))])


def lay_out(runner: Runner, options: SweepOptions, dataset: Dataset) -> Grid:
    model, examples = runner.model, dataset.search
    if options.kind is None:
        return _listed(model, options, dataset)
    layers = _layers(model, options, options.kind, dataset)
    routes = options.kind is Kind.ROUTE
    places = options.at or _each(examples)
    keys: list[Place] = (options.keys or _each(examples)) if routes else [None]
    for place in (*(options.at or ()), *(options.keys or ())):
        dataset.check_target(Target(layers[0], options.kind, at=place))
    points = [HookPoint(layer, options.kind) for layer in layers]
    parts: Sequence[int | None] = [None]
    if options.units in UNITS and options.kind not in WHOLE:
        if len(sizes := {model.anatomy.shape(point)[0] for point in points}) > 1:
            raise LesionError("The layers differ in their number of neurons. Pick like ones with --layers.")
        parts = range(sizes.pop())
    # Editing a feature that never fires changes nothing.
    live = [True] * len(parts)
    if options.kind is Kind.FEATURES and not any(live := live_features(runner, examples, [INTACT]).tolist()):
        raise LesionError("None of the dictionary's features fires on these prompts. Check its site.")
    if (size := len(points) * len(places) * len(keys) * sum(live)) > MAX_UNITS:
        raise LesionError(
            f"That sweep has {size:,} units, and the limit is {MAX_UNITS:,}. Narrow it with --at or --layers."
        )

    exists = [[not routes or any(e.attends(at, key) for e in examples) for key in keys] for at in places]
    everything = (
        Target(*point, part, at, key) if exists[row][column] and fires else None
        for point in points
        for row, at in enumerate(places)
        for column, key in enumerate(keys)
        for part, fires in zip(parts, live, strict=True)
    )
    chosen = [(cell, unit) for cell, unit in enumerate(everything) if unit]
    if not chosen:
        raise LesionError("There are no such routes: the keys of --keys come after the queries of --at.")
    return Grid(points, places, keys, [unit for _, unit in chosen], [cell for cell, _ in chosen])


def _each(examples: Sequence[Example]) -> list[Place]:
    """Positions that all prompts share: every one, else the spans and the last, else the last few."""
    lengths = {len(example.context) for example in examples}
    if len(lengths) == 1:
        return [(position,) for position in range(lengths.pop())]
    if spans := examples[0].spans:
        distinct: dict[object, Place] = {}
        for name, _ in sorted(spans, key=lambda span: span[1]):
            distinct.setdefault(tuple(dict(example.spans)[name] for example in examples), (name,))
        distinct.setdefault(tuple((len(example.context) - 1,) for example in examples), (-1,))
        return list(distinct.values())
    return [(position,) for position in range(-min(lengths), 0)]


def beyond_gradients(grid: Grid, examples: Sequence[Example], ablation: str) -> list[int]:
    """The routes, by their number, whose edits the screen cannot estimate.

    Most attention rests on the first token, and its keys and values are outliers. Editing a route to it moves
    the heads' outputs too far for a slope to tell even the sign. So does a cut that leaves only that route.
    """
    if grid.points[0].kind is not Kind.ROUTE:
        return []
    cut = ablation == "zero"
    if not cut and len({text[0] for e in examples for text in (e.context, e.donor) if text}) == 1:
        return []  # The first token is replaced by itself.
    keys = {place for place in grid.keys if any(0 in e.positions(place) for e in examples)}
    second = {place for place in grid.places if cut and any(e.positions(place) == [1] for e in examples)}
    return [number for number, unit in enumerate(grid.units) if unit.keys in keys or unit.at in second]


def window(unit: Target, size: int, model: Model) -> list[Target]:
    """The unit in this many layers, as far as the model has them. An even size reaches further down."""
    layers = range(unit.layer - size // 2, unit.layer + (size + 1) // 2)
    return [replace(unit, layer=point.layer) for point in model.points(unit.kind) if point.layer in layers]


def edits_for(unit: Target, replacement: Replacement, options: SweepOptions, model: Model) -> Edits:
    """The unit's edit, acting by every path, or only by those that the options ask for.

    A path passes through no other head (Wang et al. 2022) and no recurrent layer. It may pass through MLPs,
    unless they are frozen.
    """
    edits = frozenset(UnitEdit(each, replacement, _LAST) for each in window(unit, options.window, model))
    if options.to is None:
        return edits
    for layer in range(unit.layer + 1, model.n_layers):
        attends = layer in model.attention_layers
        edits |= {frozen_heads(layer) if attends else UnitEdit(Target(layer, Kind.ATTN_OUT), CLEAN)}
    if options.freeze_mlps:
        mlps = (Target(layer, Kind.MLP_OUT) for layer in range(model.n_layers))
        edits |= {UnitEdit(mlp, CLEAN) for mlp in mlps if mlp.point > unit.point}
    later = [receiver for receiver in options.to if receiver.layer > unit.layer]
    return ablate(later, From(edits)) if options.to else edits
