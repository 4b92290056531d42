"""All that a probe needs, checked before the model is run: prompts, target, split and sites."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lesion.data.tokens.examples import Example
from lesion.engine.forward.edits import Edits, Intervention
from lesion.engine.forward.runner import Runner
from lesion.engine.measure import sweep
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.common.dataset import Dataset
from lesion.methods.probes import split, variables
from lesion.methods.probes.options import ProbeOptions
from lesion.progress import SILENT, Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.ridge import Indices
from lesion.units import Kind, Place, Target, spell_place

LAST: Place = (-1,)


@dataclass(frozen=True)
class Position:
    """A token or a span that is probed. Its properties name spans of `ProbeData.examples`."""

    name: str
    is_last: bool

    @property
    def token(self) -> Place:
        """Its last token, which is the only one that has seen all of it."""
        return (f"token {self.name}",)

    @property
    def span(self) -> str:
        """Its tokens but the prompt's last, so that no route leads from a token to itself."""
        return f"span {self.name}"

    @property
    def exclusive(self) -> str:
        """The same, less those of any smaller position that overlaps it."""
        return f"exclusive {self.name}"


ProbeSite = tuple[int, Position]
"""The residual stream after a layer, at a position."""


@dataclass(frozen=True)
class ProbeData:
    """[prompts] in a shape, and a row of a `Subset`, refer to `distinct.prompts`."""

    distinct: split.Distinct
    examples: list[Example]
    target: variables.Variable
    layers: list[int]
    positions: list[Position]
    fitted: split.Subset
    held: split.Subset
    donors: Indices
    """[held out] for each, the place in `held` of the prompt that it is swapped with."""
    factors: dict[str, Indices]
    """[prompts] the values of each of `--factors`, as numbers."""
    warnings: list[str]

    @property
    def sites(self) -> list[ProbeSite]:
        return [(layer, position) for layer in self.layers for position in self.positions]

    @property
    def sources(self) -> list[Position]:
        """The positions at which a route can start."""
        return [position for position in self.positions if not position.is_last]

    def measure_held_out(
        self, runner: Runner, edit_sets: Sequence[Edits], progress: Progress = SILENT
    ) -> tuple[Floats, Floats]:
        """[edit sets, held out] the metric, and 1 where the answer is right. Equal sets are run once."""
        numbers = {edits: number for number, edits in enumerate(dict.fromkeys(edit_sets))}
        examples = [self.examples[row] for row in self.held.rows]
        found = sweep.measure(runner, examples, list(map(Intervention, numbers)), progress)
        order = [numbers[edits] for edits in edit_sets]
        return found.metric[order], found.correct[order]


def read_inputs(model: Model, dataset: Dataset, options: ProbeOptions) -> ProbeData:
    layers = options.layers or list(range(model.n_layers))
    for layer in layers:
        model.check_target(Target(layer, Kind.RESID_POST))
    distinct, warnings = split.distinct(dataset.source.prompts, options.target), list[str]()
    target = variables.read_target(distinct.prompts, options.target, options.kind, warnings)
    fitted, held = split.split(distinct.prompts, target, options.group_by, options.holdout, options.seed)
    counted = replace(dataset, search=[dataset.search[row] for row in distinct.rows])
    positions, examples = _locate(counted, options.at)
    factors = {name: variables.levels_of(distinct.prompts, name) for name in options.factors or ()}
    donors = split.swap_donors(target, held) if held else held.rows
    split.check_factors(factors, held)
    data = ProbeData(distinct, examples, target, layers, positions, fitted, held, donors, factors, warnings)
    if options.routes and not data.sources:
        raise LesionError(
            "--routes needs positions before the last token. Name spans in span:NAME columns, or pass --at."
        )
    return data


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
            (f"token {position.name}", tokens[-1:]),
            (position.span, tuple(token for token in tokens if token != end)),
            (position.exclusive, tuple(token for token in tokens if token not in taken)),
        ]
        taken.update(tokens)
    return replace(example, spans=tuple(spans), donor=None)
