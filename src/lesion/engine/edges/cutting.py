"""The behaviour with some edges cut, each at all tokens or at some: exactly, and to first order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from lesion.data.circuits.edge_names import Edge, OtherEdges
from lesion.data.circuits.edges import Bools
from lesion.data.tokens.examples import Example, Reading, Tokens
from lesion.engine.edges.attribution import WholeRun, integrated
from lesion.engine.edges.measure import edge_batches
from lesion.engine.edges.pairs import Pairs
from lesion.engine.edges.patching import PatchedRun
from lesion.engine.edges.wiring import Wiring
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import INTACT, Edits, Intervention, Replacement
from lesion.engine.forward.readout import Readout, Swept
from lesion.engine.jobs.records import Arrays
from lesion.engine.measure.sweep import sharing_order
from lesion.progress import SILENT, Progress
from lesion.stats.bootstrap import Floats
from lesion.units import Place, Target

_SHARES = (0.1, 0.3, 0.5, 0.7, 0.9)
"""Of the way from the replacement's embeddings to the prompt's."""


def _edges(targets: Iterable[Target]) -> Iterator[Edge]:
    for target in targets:
        assert isinstance(target, Edge | OtherEdges)
        yield from target.kept if isinstance(target, OtherEdges) else [target]


class CutBatch:
    """Runs on one batch. The targets of their edits are edges, and a cut one carries the replacement."""

    def __init__(self, wiring: Wiring, examples: Sequence[Example], replacement: Replacement) -> None:
        self.pairs, self._graph = Pairs(wiring, examples, replacement), wiring.graph
        self._last: PatchedRun | None = None
        self._groups: dict[frozenset[Place], tuple[Tensor | None, dict[Place, Bools]]] = {}

    @cached_property
    def clean(self) -> Tensor:
        return self._run(INTACT).logits

    @cached_property
    def readout(self) -> Readout:
        return Readout(self.pairs.batch, self.clean)

    def logits(self, edits: Edits) -> Tensor:
        """[R, vocabulary]."""
        return self._run(edits).logits if edits else self.clean

    def _run(self, edits: Edits) -> PatchedRun:
        earlier, self._last = self._last, None
        self._last = PatchedRun(self.pairs, *self._mask(edits), earlier=earlier)
        return self._last

    def harms(self, edits: Edits) -> Tensor:
        """[B, writers, readers] the fall in the answer's score if each edge is cut too, to first order."""
        score, self._last = self.readout.answer_score, None
        return PatchedRun(self.pairs, *self._mask(edits), tracked=True).harms(score)

    def _grouped(self, places: frozenset[Place]) -> tuple[Tensor | None, dict[Place, Bools]]:
        """Tokens that lie in the same places form a group. Gives [A] each one's, and each place's groups."""
        if len(places) == 1:
            return None, {None: np.ones(1, dtype=bool)}
        if places not in self._groups:
            view, ordered = self.pairs.view, sorted(places, key=str)
            inside = torch.stack([view.rows(view.batch.inside(place)) for place in ordered]).cpu().numpy()
            table, groups = np.unique(inside, axis=1, return_inverse=True)
            on_device = torch.from_numpy(groups.ravel()).to(self.pairs.model.device)
            self._groups[places] = on_device, dict(zip(ordered, table, strict=True))
        return self._groups[places]

    def _mask(self, edits: Edits) -> tuple[Bools, Tensor | None]:
        targets = [edit.target for edit in edits]
        places = (place for edge in _edges(targets) for place in (edge.at, *(at for _, at in edge.spared)))
        groups, inside = self._grouped(frozenset([None, *places]))
        mask = np.repeat(self._graph.real[None], len(inside[None]), 0)
        for target in targets:
            if isinstance(target, Edge):
                spared = np.any([inside[place] for _, place in target.spared], axis=0)
                mask[inside[target.at] & ~spared, *self._graph.cell(target)] = False
                continue
            kept = np.zeros_like(mask)
            for edge in _edges([target]):
                kept[inside[edge.at], *self._graph.cell(edge)] = True
            mask &= kept
        return mask, groups


_Read = Callable[[CutBatch, Edits], Tensor]


class Cuts:
    """Measures on some examples. With `keep`, examples that fit one batch keep its passes between calls."""

    def __init__(
        self, wiring: Wiring, examples: Sequence[Example], replacement: Replacement, *, keep: bool = False
    ) -> None:
        self._wiring, self._examples, self._replacement, self._keep = wiring, examples, replacement, keep
        self._kept: CutBatch | None = None

    def release(self) -> None:
        self._kept = None

    def batches(self, *, gradients: bool = False) -> Batches:
        graph = self._wiring.graph
        streams = len(graph.writers) + gradients * (len(graph.writers) + 2 * len(graph.readers))
        return edge_batches(self._wiring, self._examples, streams, self._replacement, gradients=gradients)

    def each(
        self, read: _Read, edit_sets: Sequence[Edits], progress: Progress, *, gradients: bool = False
    ) -> Iterator[tuple[int, list[int], NDArray[np.float32]]]:
        """A set of edits by its number, a batch's indices, and what was read there."""
        order = sharing_order([Intervention(edits) for edits in edit_sets])
        batches = self.batches(gradients=gradients)

        def work(indices: list[int], steps: list[int]) -> Iterator[Arrays]:
            # It is put back only after a success, so that running out of memory frees it.
            whole, batch, self._kept = len(indices) == len(self._examples), self._kept, None
            if batch is None or not whole:
                batch = CutBatch(self._wiring, batches.of(indices), self._replacement)
            for step in steps:
                yield (read(batch, edit_sets[order[step]]).cpu().numpy(),)
            self._kept = batch if whole and self._keep else None

        about = read.__qualname__, edit_sets, self._replacement
        for piece in loop.by_step(batches, about, len(order), work, progress):
            yield order[piece.step], piece.indices, piece.values[0]

    def measure(self, interventions: Sequence[Intervention], progress: Progress = SILENT) -> Swept:
        """No energy is measured."""

        def read(batch: CutBatch, edits: Edits) -> Tensor:
            readout, logits = batch.readout, batch.logits(edits)
            return torch.stack([*readout.metric(logits), readout.top_choice(logits)])

        edit_sets = [each.all_edits for each in interventions]
        found = np.full((4, len(edit_sets), len(self._examples)), np.nan)
        for number, indices, values in self.each(read, edit_sets, progress):
            found[1:, number, indices] = values
        return Swept(*found)

    def harms(self, bases: Sequence[Edits], progress: Progress = SILENT) -> Floats:
        """[bases, edges, examples] `CutBatch.harms`, with the edges in the matrix's order."""
        return self._by_edge(CutBatch.harms, bases, progress)

    def integrated(self) -> Floats:
        """[edges, examples] EAP-IG in the intact model."""

        def read(batch: CutBatch, _: Edits) -> Tensor:
            return integrated(WholeRun(batch.pairs), batch.readout.answer_score, _SHARES)

        found: Floats = self._by_edge(read, [INTACT], SILENT)[0]
        return found

    def _by_edge(self, read: _Read, bases: Sequence[Edits], progress: Progress) -> Floats:
        real = self._wiring.graph.real
        found = np.zeros((len(bases), int(real.sum()), len(self._examples)))
        for number, indices, values in self.each(read, bases, progress, gradients=True):
            found[number][:, indices] = values[:, real].T
        return found


def losses(
    wiring: Wiring,
    windows: Sequence[Tokens],
    replacement: Replacement,
    edit_sets: Sequence[Edits],
    progress: Progress = SILENT,
) -> Floats:
    """[edit sets, windows] the mean cross-entropy, in nats, of every token but the first."""
    examples = [
        Example(row, window[:-1], ((window[-1],),), reading=Reading("all"))
        for row, window in enumerate(windows)
    ]

    def read(batch: CutBatch, edits: Edits) -> Tensor:
        packed = batch.pairs.batch
        targets = packed.reads.new_tensor([windows[example.row][1:] for example in packed.examples])
        ordered = torch.empty_like(packed.reads).index_copy_(0, packed.energy_reads, targets.flatten())
        by_read = functional.cross_entropy(batch.logits(edits), ordered, reduction="none")
        return by_read[packed.energy_reads].view_as(targets).mean(1)

    found = np.zeros((len(edit_sets), len(windows)))
    for number, indices, values in Cuts(wiring, examples, replacement).each(read, edit_sets, progress):
        found[number, indices] = values
    return found
