"""The loops that methods ask of edges: scores, the behaviour of circuits, and a mask's slopes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lesion.data.circuits.edges import Cell
from lesion.data.tokens.examples import Example
from lesion.engine.edges.attribution import WholeRun, attributed, integrated
from lesion.engine.edges.pairs import RESAMPLE, Pairs, first_difference
from lesion.engine.edges.patching import EdgeMask, PatchedRun
from lesion.engine.edges.wiring import Wiring
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import Replacement
from lesion.engine.forward.readout import Readout
from lesion.engine.jobs.records import Arrays
from lesion.progress import SILENT, Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.moments import Moments


def edge_batches(
    wiring: Wiring,
    examples: Sequence[Example],
    streams: int,
    replacement: Replacement = RESAMPLE,
    *,
    gradients: bool,
) -> Batches:
    """`streams` is how many copies of the residual stream a computed token holds, besides its graph."""
    anatomy, graph = wiring.runner.model.anatomy, wiring.graph
    width, heads, inner = anatomy.width, anatomy.n_heads * anatomy.head_width, anatomy.inner_width
    layer = 3 * width + 6 * heads + gradients * (3 * inner + 6 * width + 12 * heads)
    wide = 4 // wiring.runner.model.dtype.itemsize * width
    computed = graph.n_layers * layer + (streams + 9 * graph.n_heads) * wide
    share = max(1 - first_difference(example, replacement) / example.length for example in examples)
    donor = 3 * inner + 4 * width + 2 * graph.n_layers * heads
    return Batches(wiring.runner, examples, values_per_token=donor + round(share * computed))


def scores(
    wiring: Wiring,
    examples: Sequence[Example],
    halves: Sequence[int],
    steps: int,
    progress: Progress = SILENT,
) -> tuple[Moments, Floats]:
    """Each edge's score over the examples, and its [2, writers, readers] sum in each half of them.

    With `steps`, gradients are integrated from the counterfactual's embeddings. With 0, it is plain EAP.
    """
    batches = edge_batches(wiring, examples, len(wiring.graph.writers), gradients=True)

    def work(indices: list[int]) -> Arrays:
        clean = WholeRun(Pairs(wiring, batches.of(indices)), tracked=not steps)
        score = Readout(clean.pairs.batch, clean.logits).answer_score
        shares = [step / steps for step in range(steps)]
        found = integrated(clean, score, shares) if steps else attributed(clean, score)
        sides = torch.eye(2)[[halves[index] for index in indices]].T.to(found)
        return torch.tensordot(sides, found, 1).cpu().numpy(), found.square().sum(0).cpu().numpy()

    sums, squares = loop.total(batches, ("edge scores", list(halves), steps), work, progress)
    distinct = len({example.original for example in examples})
    return Moments.of_sums(sums.sum(0), squares, len(examples), distinct), sums


def _without(pairs: Pairs, writers: Sequence[int], *, tracked: bool = False) -> WholeRun:
    return WholeRun(pairs, gone=[*map(pairs.wiring.graph.unit, writers)], tracked=tracked)


def under_losses(
    wiring: Wiring, examples: Sequence[Example], losses: Sequence[Sequence[int]], progress: Progress = SILENT
) -> Floats:
    """[losses, writers, readers] EAP scores with each set of writers ablated."""
    batches = edge_batches(wiring, examples, len(wiring.graph.writers), gradients=True)

    def work(indices: list[int]) -> Arrays:
        clean = WholeRun(pairs := Pairs(wiring, batches.of(indices))).logits
        score = Readout(pairs.batch, clean).answer_score
        found = [attributed(_without(pairs, writers, tracked=True), score).sum(0) for writers in losses]
        return (torch.stack(found).cpu().numpy(),)

    return loop.total(batches, ("edge scores under losses", losses), work, progress)[0] / len(examples)


def cut(
    wiring: Wiring,
    examples: Sequence[Example],
    cuts: Sequence[tuple[tuple[int, ...], Cell]],
    progress: Progress = SILENT,
) -> Floats:
    """[cuts, examples] with some writers ablated, how far the metric falls if an edge is cut as well."""
    batches = edge_batches(wiring, examples, 2 * len(wiring.graph.writers), gradients=False)
    distinct = list(dict.fromkeys(cuts))

    def work(indices: list[int], steps: list[int]) -> Iterator[Arrays]:
        clean = WholeRun(pairs := Pairs(wiring, batches.of(indices))).logits
        metric = Readout(pairs.batch, clean).value
        for writers, own in groupby((distinct[step] for step in steps), key=itemgetter(0)):
            changes = (run := _without(pairs, writers)).changes()
            for _, (writer, reader) in own:
                yield ((metric(run.logits) - metric(run.cut(reader, changes[writer]))).cpu().numpy(),)

    values = np.zeros((len(distinct), len(examples)))
    for piece in loop.by_step(batches, ("edge cuts", distinct), len(distinct), work, progress):
        values[piece.step, piece.indices] = piece.values[0]
    return values[[*map(distinct.index, cuts)]]


class Behaviour(NamedTuple):
    """Each is [masks, examples]."""

    metric: Floats
    correct: Floats
    """1 where the answer wins, else 0."""
    kl: Floats
    """KL(intact ‖ patched) of the next token, in nats."""
    agrees: Floats
    """1 where the likeliest next token is the intact model's, else 0."""


def _divergence(clean: Tensor) -> Callable[[Tensor], Tensor]:
    """From the intact model's [R, vocabulary] logits, a function that gives each row's KL from them."""
    p, log_p = clean.softmax(-1), clean.log_softmax(-1)
    return lambda logits: (p * (log_p - logits.log_softmax(-1))).sum(-1)


def behaviour(
    wiring: Wiring, examples: Sequence[Example], masks: Sequence[EdgeMask], progress: Progress = SILENT
) -> Behaviour:
    batches = edge_batches(wiring, examples, len(wiring.graph.writers), gradients=False)

    def work(indices: list[int], steps: list[int]) -> Iterator[Arrays]:
        clean = WholeRun(pairs := Pairs(wiring, batches.of(indices))).logits
        readout, following = Readout(pairs.batch, clean), clean[: len(indices)]
        divergence, top = _divergence(following), following.argmax(-1)
        for mask in (masks[step] for step in steps):
            logits = clean if np.array_equal(mask, wiring.graph.real) else PatchedRun(pairs, mask).logits
            found = (
                *readout.metric(logits),
                divergence(logits[: len(top)]),
                logits[: len(top)].argmax(-1) == top,
            )
            yield (torch.stack([values.float() for values in found]).cpu().numpy(),)

    values = np.zeros((len(Behaviour._fields), len(masks), len(examples)))
    for piece in loop.by_step(batches, ("edge masks", masks), len(masks), work, progress):
        values[:, piece.step, piece.indices] = piece.values[0]
    return Behaviour(*values)


def divergence_slopes(
    wiring: Wiring, examples: Sequence[Example], masks: Sequence[EdgeMask], weight: float
) -> tuple[Floats, Floats]:
    """[masks] how far each run is from the intact model's, and the slope of that in each mask.

    It is the KL at all tokens that are read, plus `weight` times the metric's squared errors.
    """
    graph = wiring.graph
    batches = edge_batches(wiring, examples, 2 * (len(graph.writers) + len(graph.readers)), gradients=True)

    def work(indices: list[int]) -> Arrays:
        clean, found = WholeRun(pairs := Pairs(wiring, batches.of(indices))).logits, []
        divergence, metric = _divergence(clean), Readout(pairs.batch, clean).value
        intact = metric(clean)

        def loss(logits: Tensor) -> Tensor:
            return divergence(logits).sum() + weight * (metric(logits) - intact).square().sum()

        for mask in masks:
            run = PatchedRun(pairs, mask, tracked=True)
            found.append((loss(run.logits.detach()), run.slopes(loss)))
            del run
        return tuple(torch.stack(each).cpu().numpy() for each in zip(*found, strict=True))

    total, slopes = loop.total(batches, ("divergence slopes", masks, weight), work)
    return total, slopes
