"""From the edits that users write to the engine's, once the model and the prompts are known."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from lesion.data.tokens.examples import Example
from lesion.engine.forward import edits as engine
from lesion.engine.forward.runner import Runner
from lesion.engine.measure.means import mean_outputs
from lesion.engine.model.model import Model
from lesion.errors import LesionError, quote
from lesion.methods.common.dataset import Dataset
from lesion.methods.interventions.edit import Edit, PendingMean, PendingNoise, PendingValues
from lesion.stats.seeds import stream
from lesion.units import Target

EditsLike = Edit | Iterable[Edit] | None
_NOISE = 3
"""Meng et al. (2022) add noise of this many times the embeddings' own spread."""


class GivenEdits:
    """Refuses what is no edit, or has no place in the model."""

    def __init__(self, model: Model, edits: EditsLike, first: Sequence[Edit] = ()) -> None:
        edits = () if edits is None else edits
        self._edits = [
            *first,
            *(edits if isinstance(edits, Iterable) and not isinstance(edits, str) else [edits]),
        ]
        for edit in self._edits:
            if not isinstance(edit, Edit):
                raise LesionError(f"{quote(edit)} is not an edit. Make one as in lesion.Edit.zero('L9H9').")
        self._targets = [[x for named in edit._units for x in named.targets(model)] for edit in self._edits]
        self.targets = [target for own in self._targets for target in own]
        for target in self.targets:
            model.check_target(target)

    def __str__(self) -> str:
        return "; ".join(f"{edit._verb} {', '.join(map(str, edit._units))}" for edit in self._edits)

    @property
    def ablation(self) -> str:
        """What the prompts must be made ready for."""
        replacements = [edit._replacement for edit in self._edits]
        means = any(isinstance(own, PendingMean) and own.over is None for own in replacements)
        return "resample" if engine.Resample() in replacements else "mean" if means else "zero"

    @property
    def trainable(self) -> bool:
        """Whether a gradient may be wanted. Nothing tells what a function holds."""
        return any(edit._trainable for edit in self._edits)

    def made(self, runner: Runner, dataset: Dataset, examples: Sequence[Example]) -> engine.Edits:
        """`examples` are the dataset's as they will be run, with room for any new tokens."""
        return frozenset(
            engine.UnitEdit(target, replacement, order, _subspace(runner.model, edit, target))
            for order, (edit, targets) in enumerate(zip(self._edits, self._targets, strict=True))
            for target, replacement in zip(
                targets, _replacements(runner, dataset, examples, edit, targets, order), strict=True
            )
        )


def _replacements(
    runner: Runner,
    dataset: Dataset,
    examples: Sequence[Example],
    edit: Edit,
    targets: list[Target],
    order: int,
) -> Iterable[engine.Replacement]:
    pending, points = edit._replacement, set(engine.value_points(target.point for target in targets))
    match pending:
        case PendingMean(over=None):
            return [dataset.mean(runner, points)] * len(targets)
        case PendingMean(over=over) if over:
            return [mean_outputs(runner, dataset.encoder.examples(over.prompts, []), points)] * len(targets)
        case PendingNoise(std):
            return [_noise(runner.model, examples, x, std, (dataset.seed, f"{order} {x}")) for x in targets]
        case PendingValues():
            return _given(runner.model, examples, len(dataset.source.prompts), edit, targets)
    assert not isinstance(pending, PendingMean)
    return [pending] * len(targets)


def _subspace(model: Model, edit: Edit, target: Target) -> engine.Subspace | None:
    if (directions := edit._directions) is None:
        return None
    shape = model.shape(target)
    if not shape or shape not in (directions.shape, directions.shape[1:]):
        raise LesionError(
            f"The directions for {target} have shape {list(directions.shape)}, but one token's values there "
            f"have shape {list(shape)}. Give one such vector, or several as rows."
        )
    rows = directions.reshape(-1, torch.Size(shape).numel()).float()
    basis, sizes = torch.linalg.qr(rows.T)
    if len(rows) > len(basis) or not (sizes.diagonal().abs() > 1e-5 * rows.norm(dim=1)).all():
        raise LesionError(f"One of the directions for {target} is zero, or a mixture of the others.")
    return engine.Subspace(basis)


def _given(
    model: Model, examples: Sequence[Example], n_rows: int, edit: Edit, targets: list[Target]
) -> Iterator[engine.Replacement]:
    """The examples may be only some of the input's `n_rows`."""
    pending, shared = edit._replacement, None
    assert isinstance(pending, PendingValues)
    values = pending.values
    by_layer = len(edit._units) == 1 and edit._units[0].stacked
    for layer, target in enumerate(targets):
        shape = model.shape(target)
        if isinstance(values, Tensor) and values.shape in ((), shape, (1, *shape)):
            yield (shared := shared or engine.Affine(pending.factor, values))
            continue
        each = [own[None] if isinstance(values, Tensor) or own.shape == shape else own for own in values]
        if by_layer and all(own.shape[1:] == (len(targets), *shape) for own in each):
            each = [own[:, layer] for own in each]
        if isinstance(values, Tensor) and (len(each) != n_rows or each[0].shape[1:] != shape):
            raise LesionError(
                f"The vector for {target} has shape {list(values.shape)}, but one token's values there "
                f"have shape {list(shape)}."
            )
        if len(each) not in (1, n_rows):
            raise LesionError(f"There are values for {len(each)} prompts at {target}, but {n_rows} prompts.")
        yield _by_token(pending.factor, examples, [each[e.row % len(each)] for e in examples], target, shape)


def _by_token(
    factor: float, examples: Sequence[Example], each: Sequence[Tensor], target: Target, shape: tuple[int, ...]
) -> engine.PerRow:
    """One token's values serve the whole place. More go to its tokens in turn, and later ones stay as is."""
    slots, first = dict[int, Sequence[int]](), 0
    for example, values in zip(examples, each, strict=True):
        positions = example.positions(target.at)
        fewest = sum(position < len(example.context) for position in positions)
        if values.shape[1:] != shape or not (len(values) == 1 or fewest <= len(values) <= len(positions)):
            raise LesionError(
                f"The values for {target} in row {example.row} have shape {list(values.shape)}, but that "
                f"prompt needs {[fewest or len(positions), *shape]}."
            )
        places = {position: first + n for n, position in enumerate(positions[: len(values)])}
        slots[example.row] = (
            [first] if len(values) == 1 else [places.get(p, -1) for p in range(example.length)]
        )
        first += len(values)
    return engine.PerRow(factor, torch.cat(list(each)), slots)


def _noise(
    model: Model, examples: Sequence[Example], target: Target, std: float | None, seed: tuple[int, str]
) -> engine.PerRow:
    if std is None:
        tokens = [e.context[p] for e in examples for p in e.positions(target.at) if p < len(e.context)]
        ids = torch.tensor(sorted(set(tokens or examples[0].context)), device=model.device)
        std = _NOISE * float(model.hf_model.get_input_embeddings()(ids).float().std())
    shape, each = model.shape(target), []
    for example in examples:
        size = max(len(example.positions(target.at)), 1), *shape
        draws = stream(seed[0], f"noise {seed[1]}", example.row).standard_normal(size, "float32")
        each.append(std * torch.from_numpy(draws))
    return _by_token(1, examples, each, target, shape)
