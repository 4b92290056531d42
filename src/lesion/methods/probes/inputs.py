"""All that a probe needs, checked before the model is run: prompts, target, split and sites."""

from dataclasses import replace

from lesion.data.tokens.examples import Example
from lesion.engine.model.model import Model
from lesion.errors import LesionError, quote
from lesion.methods.common.dataset import Dataset
from lesion.methods.probes import split
from lesion.methods.probes.options import ProbeOptions
from lesion.methods.probes.variables import read_labels, read_target
from lesion.units import Kind, Place, Target, spell_place

LAST: Place = (-1,)


class Position:
    """A token or a span that is probed. Its attributes name spans of `ProbeData.examples`."""

    def __init__(self, name: str, is_last: bool) -> None:
        self.name, self.is_last = name, is_last
        self.token = (f"token {name}",)
        """Its last token, which is the only one that has seen all of it."""
        self.span = f"span {name}"
        """Its tokens but the prompt's last, so that no route leads from a token to itself."""
        self.exclusive = f"exclusive {name}"
        """The same, less those of any smaller position that overlaps it."""


ProbeSite = tuple[int, Position]
"""The residual stream after a layer, at a position."""


class ProbeData:
    """[prompts] in a shape, and a row of a `Subset`, refer to `distinct.prompts`."""

    def __init__(self, model: Model, dataset: Dataset, options: ProbeOptions) -> None:
        self.layers = options.layers or list(range(model.n_layers))
        for layer in self.layers:
            model.check_target(Target(layer, Kind.RESID_POST))
        if options.routes and model.anatomy.hybrid:
            raise LesionError(
                f"Part of {quote(model.name, 200)} is recurrent, and would carry a token's content around "
                "every cut. Leave out --routes."
            )
        self.distinct, self.warnings = split.Distinct(dataset.source.prompts, options.target), list[str]()
        prompts = self.distinct.prompts
        self.target = target = read_target(prompts, options.target, options.kind, self.warnings)
        self.fitted, self.held = split.split(prompts, target, options.group_by, options.holdout, options.seed)
        counted = replace(dataset, search=[dataset.search[row] for row in self.distinct.rows])
        self.positions, self.examples = _locate(counted, options.at)
        self.sites = [(layer, position) for layer in self.layers for position in self.positions]
        self.sources = [position for position in self.positions if not position.is_last]
        """The positions at which a route can start."""
        self.factors = {name: read_labels(prompts, name).levels for name in options.factors or ()}
        """[prompts] the values of each of `--factors`, as numbers."""
        self.donors = split.swap_donors(target, self.held) if self.held else self.held.rows
        """[held out] for each, the place in `held` of the prompt that it is swapped with."""
        split.check_factors(self.factors, self.held)
        if options.routes and not self.sources:
            remedy = "Name spans in span:NAME columns, or pass --at."
            raise LesionError(f"--routes needs positions before the last token. {remedy}")


def _locate(dataset: Dataset, asked: list[Place] | None) -> tuple[list[Position], list[Example]]:
    """The positions from left to right, and the examples with their spans. Equal places count once."""
    examples = dataset.search
    if asked is None:
        asked = [LAST, *((name,) for name, _ in examples[0].spans)]
    elif not asked:
        if len(lengths := {len(example.context) for example in examples}) > 1:
            raise LesionError(
                f"--at each needs prompts of one length, and these have {min(lengths)} to {max(lengths)} "
                "tokens. Name spans in span:NAME columns, or count from the end, as in --at=-2,-1."
            )
        asked = [(position,) for position in range(min(lengths))]
    places: dict[tuple[tuple[int, ...], ...], Place] = {}  # By their tokens in every example.
    for place in asked:
        dataset.check_place(place)
        places.setdefault(tuple(tuple(example.positions(place)) for example in examples), place)
    order = sorted(places, key=lambda by_example: sum(tokens[-1] for tokens in by_example))
    last = tuple((len(example.context) - 1,) for example in examples)
    positions = [Position(spell_place(places[by_example]), by_example == last) for by_example in order]
    return positions, [
        _with_spans(example, dict(zip(positions, tokens, strict=True)))
        for example, *tokens in zip(examples, *order, strict=True)
    ]


def _with_spans(example: Example, tokens_of: dict[Position, tuple[int, ...]]) -> Example:
    end = len(example.context) - 1
    spans, taken = list(example.spans), {end}
    for position, tokens in sorted(tokens_of.items(), key=lambda pair: len(pair[1])):
        spans += [
            (*position.token, tokens[-1:]),
            (position.span, tuple(token for token in tokens if token != end)),
            (position.exclusive, tuple(token for token in tokens if token not in taken)),
        ]
        taken.update(tokens)
    return replace(example, spans=tuple(spans), donor=None)
