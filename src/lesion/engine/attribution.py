"""Direct logit attribution: the logit as a sum of what each part wrote to the residual stream."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from lesion.data.examples import Example
from lesion.engine.anatomy import Layer
from lesion.engine.batching import split_blocks
from lesion.engine.layout import Block, pack
from lesion.engine.model import Model
from lesion.engine.runner import Runner, Taps
from lesion.progress import SILENT, Progress
from lesion.targets import Kind, Point, Target

_WRITES = (Kind.HEADS, Kind.MLP_OUT)


def obstacle(model: Model) -> str | None:
    """Why the model's logits cannot be split into parts, if they cannot."""
    if model.anatomy.final_norm is None:
        return "its last block does not lead through one norm to the unembedding"
    return next(filter(None, map(model.anatomy.obstacle, model.points(Kind.MLP_OUT))), None)


def part_names(model: Model) -> list[str]:
    """The rows of `attribute`, in order."""
    mlps = [str(Target(*point)) for point in model.points(Kind.MLP_OUT)]
    return [*map(str, model.heads), *mlps, "embedding", "biases"]


def attribute(
    runner: Runner, examples: Sequence[Example], progress: Progress = SILENT
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """[parts, examples] contributions, and the [examples] logits that they sum to.

    The logit is the unembedding's output, before any cap or scale: that of the first answer, less that
    of the first wrong answer, at the first token where the two differ. With no answer it is the top
    token's. Norms are held at the scale that they had, which makes them linear.
    """
    parts, logits = np.zeros((len(part_names(runner.model)), len(examples))), np.zeros(len(examples))
    examples = [_at_first_difference(example) for example in examples]
    blocks = split_blocks(runner, examples)
    for indices in progress.track(blocks, len(blocks)):
        found = _attribute_block(runner, pack([examples[i] for i in indices], runner.model.device))
        parts[:, indices], logits[indices] = (x.cpu().double().numpy() for x in found)
    return parts, logits


def _at_first_difference(example: Example) -> Example:
    if not example.wrong_answers:
        return replace(example, answers=tuple(answer[:1] for answer in example.answers[:1]))
    right, wrong = example.answers[0], example.wrong_answers[0]
    same = 0
    while same < min(len(right), len(wrong)) - 1 and right[same] == wrong[same]:
        same += 1
    return replace(example, after=right[:same], answers=((right[same],),), wrong_answers=((wrong[same],),))


def _attribute_block(runner: Runner, block: Block) -> tuple[Tensor, Tensor]:
    model, seen = runner.model, dict[Point, Tensor]()
    first, last = Point(0, Kind.RESID_PRE), Point(model.n_layers - 1, Kind.RESID_POST)

    def keep(point: Point, values: Tensor) -> None:
        seen[point] = values[block.reads][None]

    points = [first, last, *(point for kind in _WRITES for point in model.points(kind))]
    capped = runner.forward(block, Taps(watchers={point: partial(keep, point) for point in points}))
    choice = torch.zeros_like(capped)
    for row, example in enumerate(block.examples):
        choice[row, example.answers[0][0] if example.answers else int(capped[row].argmax())] += 1
        for wrong in example.wrong_answers:
            choice[row, wrong[0]] -= 1

    norm, unembedding = model.anatomy.final_norm, model.hf_model.get_output_embeddings()
    assert norm is not None
    normed = norm(seen[last])
    logit = _dot(choice[None], unembedding(normed))
    direction, bias = _through_linear(unembedding, normed, choice[None])
    direction, shift = _through_norm(norm, seen[last], direction)
    heads, biases = [], bias + shift
    for index, layer in enumerate(model.anatomy.layers):
        own, bias = _split_heads(layer, seen[Point(index, Kind.HEADS)], direction)
        heads.append(own[0].T)
        biases += bias
    whole = [_dot(direction, seen[point]) for point in (*model.points(Kind.MLP_OUT), first)]
    return torch.cat([*heads, *whole, biases]), logit[0]


def _split_heads(layer: Layer, heads: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """[1, B, heads] contributions along a direction of the stream, and [1, B] those of the biases."""
    shift = torch.zeros((), device=heads.device)
    if layer.writers and layer.writers[0] is not layer.attention:
        direction, shift = _through_norm(layer.writers[0], layer.projection(heads.flatten(2)), direction)
    slope, bias = _through_linear(layer.projection, heads.flatten(2), direction)
    return _dot(slope.view_as(heads), heads), bias + shift


def _through_linear(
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
    reach = _dot(_through_linear(norm, inputs, functional.normalize(change, dim=-1))[0], inputs)
    slope, constant = _through_linear(norm, inputs, direction)
    return slope * (change.norm(dim=-1) / reach).where(reach != 0, 0)[..., None], constant


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a.float() * b.float()).sum(-1)
