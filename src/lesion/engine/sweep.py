"""The exact sweep. Each pass resumes at the first layer where its edits differ from the last pass's."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from lesion.data.examples import Example
from lesion.engine.batching import split_blocks
from lesion.engine.edits import INTACT, Edits
from lesion.engine.layout import pack
from lesion.engine.readout import Readout
from lesion.engine.replacements import Replacer
from lesion.engine.runner import Runner, Trace
from lesion.engine.work import Item, Measurements, Trial, merge
from lesion.progress import SILENT, Progress


def measure(
    runner: Runner, examples: Sequence[Example], trials: Sequence[Trial], progress: Progress = SILENT
) -> Measurements:
    """Run every trial on every example."""
    items = plan(runner, examples, trials)
    outcomes = progress.track(execute(runner, examples, trials, items), len(items))
    return merge(outcomes, len(trials), len(examples))


def plan(runner: Runner, examples: Sequence[Example], trials: Sequence[Trial]) -> list[Item]:
    """The sweep's items, in the order that shares most work.

    Sorting trials by their edits, layer by layer, walks the tree of shared layers depth first. So "u
    and the primaries" follows "u alone", and reuses its layers up to the first primary.
    """

    def by_layer(index: int) -> list[tuple[int, int, str]]:
        edits = sorted(trials[index].all_edits, key=lambda edit: edit.target)
        return [(-e.target.layer, e.target.index, type(e.replacement).__name__) for e in edits]

    order = sorted(range(len(trials)), key=by_layer)
    return [Item(trial, tuple(block)) for block in split_blocks(runner, examples) for trial in order]


def execute(
    runner: Runner, examples: Sequence[Example], trials: Sequence[Trial], items: Iterable[Item]
) -> Iterator[tuple[Item, Measurements]]:
    """Run any of a plan's items. Their order changes the time taken and nothing else."""
    for indices, group in groupby(items, key=lambda item: item.examples):
        passes = _Passes(runner, [examples[i] for i in indices], trials)
        for item in group:
            yield item, passes.run(trials[item.trial])
        del passes  # Free this block before the next is built.


class _Passes:
    """Successive passes over one block, each resuming from the one before."""

    def __init__(self, runner: Runner, examples: Sequence[Example], trials: Sequence[Trial]) -> None:
        replacements = list({edit.replacement for trial in trials for edit in trial.all_edits})
        self._runner = runner
        self._block = pack(
            examples,
            runner.model.device,
            lambda example: list(zip(*(r.tags(example) for r in replacements), strict=True)),
        )
        self._replacer = Replacer(runner, self._block, replacements)
        self._trace = Trace()
        self._edits = INTACT
        self._logits = runner.forward(self._block, trace=self._trace)
        self._readout = Readout(self._block, self._logits)
        self._bases = {INTACT: self._logits}
        for trial in trials:
            self._bases[trial.base] = self._logits_under(trial.base)

    def _logits_under(self, edits: Edits) -> Tensor:
        if edits in self._bases:
            return self._bases[edits]
        if edits != self._edits:
            start = min(edit.target.layer for edit in edits ^ self._edits)
            rewrite = self._replacer.rewrite(edits)
            self._logits = self._runner.forward(self._block, rewrite, trace=self._trace, start=start)
            self._edits = edits
        return self._logits

    def run(self, trial: Trial) -> Measurements:
        logits = self._logits_under(trial.all_edits)
        energy = self._readout.energy(logits, self._bases[trial.base])
        metric, correct = self._readout.metric(logits)
        return Measurements(*torch.stack([energy, metric, correct.float()]).cpu().double().numpy())
