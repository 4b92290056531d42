"""The metric before any edit, and a sweep's effects set against it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from lesion.data.tokens import alignment
from lesion.engine.forward.edits import INTACT, Intervention, nudge
from lesion.engine.forward.runner import Runner
from lesion.engine.jobs.digests import OpaqueError, digest
from lesion.engine.measure.sweep import Swept, measure
from lesion.methods.common import accuracy
from lesion.methods.common.dataset import Dataset, check_finite
from lesion.methods.common.part import PartialResult
from lesion.methods.interventions.making import GivenEdits
from lesion.methods.sweep.effects import Effects
from lesion.methods.sweep.options import RESTORE, SweepOptions
from lesion.stats.bootstrap import Bootstrap
from lesion.units import Kind, Target, spell_place


class Baseline:
    """The intact model on the prompts and, where units are patched from them, on the counterfactuals."""

    def __init__(self, runner: Runner, dataset: Dataset, options: SweepOptions, given: GivenEdits) -> None:
        self._runner, self.dataset, self._options, self._denoise = runner, dataset, options, options.denoise
        self.paired = dataset.ablation == "resample" and dataset.reference == "counterfactuals"
        self._sides = [dataset.search]
        if self.paired:
            self._sides.append([alignment.swapped(example) for example in dataset.search])
        self.examples = self._sides[options.denoise]
        """Those on which the edits are run."""
        self.base = given.made(runner, replace(dataset, search=self.examples), self.examples)
        """What stays on while each unit is edited."""

    @property
    def digest(self) -> str:
        try:
            return digest(self.base)
        except OpaqueError:  # A user's function.
            return digest(self.base, outline=True)

    @cached_property
    def _intact(self) -> list[Swept]:
        # Nudging the last bit of the embeddings shows how far rounding alone moves the metric.
        states = [
            Intervention(x) for x in (INTACT, nudge(self._runner.model.dtype), *filter(None, [self.base]))
        ]
        return [measure(self._runner, x, states if x is self.examples else states[:1]) for x in self._sides]

    @cached_property
    def noise(self) -> float:
        before, nudged, *_ = metric = self._intact[self._denoise].metric
        check_finite(metric)
        return float(np.abs(nudged - before).mean())

    def report(
        self, effects: Effects, names: Sequence[str], units: Sequence[Target | None], labels: Sequence[str]
    ) -> PartialResult:
        """`labels` name spans in place of positions. A unit is None for a part that is in no layer."""
        examples, clean, run = self.examples, self._intact[0], self._intact[self._denoise].metric
        before, whole = run[-1 if self.base else 0], run[0] if self._options.ablation == RESTORE else None
        bootstrap = Bootstrap([example.original for example in examples], self._options.seed)
        scores = effects.scores(names, bootstrap).assign(**_axes(units), label=labels)
        prompts = self.dataset.table(keep_text=self._options.keep_text).assign(metric_clean=clean.metric[0])
        if self.paired:
            prompts["n_counterfactual_tokens"] = [len(example.context) for example in self._sides[1]]
            prompts["metric_counterfactual"] = self._intact[1].metric[0]
            whole = self._intact[not self._denoise].metric[0]
        if whole is not None:
            gap, low, high = bootstrap.summarise(whole - before)
            if abs(gap) > self.noise and not low <= 0 <= high:
                scores["share"] = scores["effect"] / gap
        scores = scores.sort_values("rank", ignore_index=True)
        summary: dict[str, Any] = {
            "top": scores["unit"].head(10).tolist(),
            "metric": self.dataset.metric.value,
            "metric_before": float(before.mean()),
            "metric_clean": float(clean.metric[0].mean()),
            "metric_counterfactual": float(self._intact[1].metric[0].mean()) if self.paired else None,
            "answer_metric": examples[0].answer_metric.value,
            "accuracy_clean": float(clean.correct[0].mean()),
            "top_choice_clean": accuracy.top_share(examples[0].answer_metric, clean.top_choice[0]),
            "logit": None,
            "noise_floor": self.noise,
            "n_prompts": len(examples),
            "n_distinct_prompts": len({example.original for example in examples}),
            "n_units": len(scores),
            "n_exact": len(effects.values),
            "n_clear": int(scores["clear"].sum()),
            "axes": {"at": ["all"], "keys": ["all"]},
            "spans": {},
            "swapped": [],
        }
        exact = np.stack([effects.values[unit] for unit in effects.order().tolist() if effects.exact[unit]])
        tables = {"scores": scores, "prompts": prompts}
        return PartialResult(summary, tables, arrays={"effects": exact}) | effects.of_screen(names)


def _axes(units: Sequence[Target | None]) -> dict[str, Any]:
    """Where each unit is, for pivoting. −1 stands for no layer, or no head or neuron."""
    return {
        "layer": [-1 if unit is None else unit.layer for unit in units],
        "kind": [unit.kind.word if unit else "" for unit in units],
        "number": [-1 if unit is None or unit.index is None else unit.index for unit in units],
        "position": [spell_place(None if unit is None else unit.at) for unit in units],
        "key_position": [spell_place(u.keys) if u and u.kind is Kind.ROUTE else "" for u in units],
    }
