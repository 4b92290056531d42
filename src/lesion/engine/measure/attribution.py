"""Direct logit attribution: what each part wrote to the residual stream, as the metric weighs the logits."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from lesion.data.tokens.examples import Example, Reading
from lesion.engine.forward import loop
from lesion.engine.forward.edits import INTACT, Edits
from lesion.engine.forward.passes import Passes
from lesion.engine.forward.readout import Readout, slope_of
from lesion.engine.forward.runner import Runner
from lesion.engine.measure.capture import batches_under
from lesion.engine.model.anatomy import NOT_ADDITIVE, Layer
from lesion.engine.model.model import Model
from lesion.progress import SILENT, Progress
from lesion.units import SITES, HookPoint, Kind, Target

_EMBEDDING = HookPoint(0, Kind.RESID_PRE)


def obstacle(model: Model) -> str | None:
    """Why the model's logits cannot be split into parts, if they cannot."""
    if model.anatomy.final_norm is None:
        return "its last block does not lead through one norm to the unembedding"
    return None if all(layer.additive for layer in model.anatomy.layers) else NOT_ADDITIVE


def rounding(model: Model) -> float:
    """The share of their total size by which rounding alone can make the parts miss their sum."""
    return max(1e-4, 8 * torch.finfo(model.dtype).eps)


def shortfall(model: Model, parts: NDArray[np.float64], logits: NDArray[np.float64]) -> str | None:
    """What is wrong, if the parts that `attribute` gave do not sum to its logits."""
    gap = np.abs(parts.sum(0) - logits).mean()
    if gap <= rounding(model) * max(np.abs(parts).sum(0).mean(), 1):
        return None
    return (
        f"The parts miss the logits by {gap:.2g} on average, so something else writes to the residual "
        "stream. Remove any hook of your own from the model."
    )


def part_names(model: Model) -> list[str]:
    """The rows of `attribute`, in order."""
    return [*map(str, _parts(model)), "embedding", "biases"]


def _parts(model: Model) -> list[Target]:
    """All that writes to the residual stream, but for the embedding and the biases after the heads."""
    recurrences = [Target(*p) for p in model.points(Kind.ATTN_OUT) if p.layer not in model.attention_layers]
    return [*model.heads, *model.units(Kind.MLP_OUT), *recurrences]


def attribute(
    runner: Runner, examples: Sequence[Example], progress: Progress = SILENT
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """[parts, examples] contributions, and the [examples] weighted logits that they sum to.

    Each logit, at every token of every answer, is weighted by the slope of the answers' score in the intact
    model. So a contribution is the first-order loss of that score if the part's write alone were taken away,
    and for one token against another the sum is the logit difference. With no answer, the score is the top
    token's log-probability. The logits are the unembedding's output, before any cap or scale. Norms are held
    at the scale that they had, which makes them linear.
    """
    found = _attribute(runner, examples, [*_parts(runner.model), Target(*_EMBEDDING)], INTACT, progress)
    return found[:-1], found[-1]


def attribute_units(
    runner: Runner, examples: Sequence[Example], units: Sequence[Target], edits: Edits
) -> NDArray[np.float64]:
    """[units, examples] what these units write under the edits.

    The logits keep the intact model's weights, so that only a change in a write changes its contribution.
    """
    return _attribute(runner, examples, units, edits, SILENT)[:-2]


def _attribute(
    runner: Runner, examples: Sequence[Example], units: Sequence[Target], edits: Edits, progress: Progress
) -> NDArray[np.float64]:
    """[units + 2, examples], ending with the biases' share and the logit."""
    examples = [replace(example, scorer=None, reading=Reading()) for example in examples]
    points = {unit.point for unit in units}
    batches, ready = batches_under(runner, examples, edits)

    def work(indices: list[int]) -> Tensor:
        parts, biases, logit = _attribute_batch(runner, ready(indices), edits, points)
        return torch.stack([*(parts[unit.point][:, unit.index or 0] for unit in units), biases, logit])

    return loop.by_example(batches, ("attribution", units, edits), [len(units) + 2], work, progress)


def _attribute_batch(
    runner: Runner, passes: Passes, edits: Edits, points: Collection[HookPoint]
) -> tuple[dict[HookPoint, Tensor], Tensor, Tensor]:
    """[B, units] for each of the points, then [B] the biases outside the MLPs and [B] the logit."""
    model, batch, features = runner.model, passes.batch, runner.model.anatomy.features
    last, heads = HookPoint(model.n_layers - 1, Kind.RESID_POST), model.points(Kind.HEADS)
    hooks = passes.hooks(edits)
    seen = hooks.record([last, *heads, *points, *([features.site] if features else [])], batch.reads[None])
    logits = runner.forward(batch, hooks)
    logits = passes.clean if edits else logits
    choice = slope_of(Readout(batch, logits).answer_score, logits)

    normed, direction, biases = readout_direction(model, seen[last], choice[None])
    logit = _dot(choice[None], model.hf_model.get_output_embeddings()(normed))
    parts = {}
    for point in dict.fromkeys([*heads, *points]):
        parts[point], bias = _split(model, point, seen, direction)
        biases += bias if point in heads else 0
    owners = [owner for owner, _ in sorted(batch.read_index, key=batch.read_index.__getitem__)]
    membership = functional.one_hot(batch.reads.new_tensor(owners), len(batch.examples)).T.float()
    by_example = {point: membership @ parts[point] for point in points}
    return by_example, membership @ biases[0], membership @ logit[0]


def _split(
    model: Model, point: HookPoint, seen: dict[HookPoint, Tensor], direction: Tensor
) -> tuple[Tensor, Tensor]:
    """[R, units] contributions along a direction of the stream, and [1, R] that of any bias on the way."""
    features, values = model.anatomy.features, seen[point]
    site = features.site if features and point == features.point else point
    slope, bias = direction, torch.zeros(())
    if site.kind not in SITES:  # Heads and neurons reach the stream through a projection.
        slope, bias = pull_back(model.anatomy.layers[site.layer], site.kind, seen[site].flatten(2), direction)
    if features and point == features.point:
        slope = slope @ features.directions.T
    units = 1 if point.kind in SITES else values.shape[2]
    return (slope * values.flatten(2).float())[0].unflatten(1, (units, -1)).sum(-1), bias


def readout_direction(model: Model, final: Tensor, choice: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For the [1, B, width] stream before the final norm, and [1, B, vocabulary] weights on the logits:
    the normed stream, and the weighted logits as a [1, B, width] slope and a [1, B] constant.
    """
    norm = model.anatomy.final_norm
    assert norm is not None
    normed = norm(final)
    direction, bias = through_linear(model.hf_model.get_output_embeddings(), normed, choice)
    direction, shift = _through_norm(norm, final, direction)
    return normed, direction, bias + shift


def pull_back(layer: Layer, kind: Kind, flat: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """A direction of the stream as a slope on [1, B, columns] heads or neurons, and a constant."""
    projection, write = (
        (layer.projection, Kind.ATTN_OUT) if kind is Kind.HEADS else (layer.down, Kind.MLP_OUT)
    )
    assert projection is not None
    shift = torch.zeros((), device=flat.device)
    if norm := layer.norm_after(write):
        direction, shift = _through_norm(norm, projection(flat), direction)
    slope, bias = through_linear(projection, flat, direction)
    return slope, bias + shift


def through_linear(
    module: Callable[[Tensor], Tensor], like: Tensor, direction: Tensor
) -> tuple[Tensor, Tensor]:
    """`direction · module(x)` near x = 0, as a slope and a constant.

    The module is called and its weights never read, since they may be quantised or carry an adapter.
    """
    zero = torch.zeros_like(like, requires_grad=True)
    with torch.enable_grad():
        output = module(zero)
    (slope,) = torch.autograd.grad(output, zero, direction.to(output))
    return slope.float(), _dot(direction, output.detach())


def _through_norm(norm: nn.Module, inputs: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """`direction · norm(x)` as a slope and a constant, with the norm's scale held at that of `inputs`.

    Near zero, any norm is its frozen self at another scale. So this needs no knowledge of its kind.
    """
    change = norm(inputs).float() - norm(torch.zeros_like(inputs)).float()
    reach = _dot(through_linear(norm, inputs, functional.normalize(change, dim=-1))[0], inputs)
    slope, constant = through_linear(norm, inputs, direction)
    return slope * (change.norm(dim=-1) / reach).where(reach != 0, 0)[..., None], constant


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a.float() * b.float()).sum(-1)
