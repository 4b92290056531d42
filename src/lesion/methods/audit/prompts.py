"""The prompts of an audit: their groups, their split, and their kinds of ablation."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from lesion.data.files import columns, spans
from lesion.data.needles.trials import NEEDLE
from lesion.data.prompts.prompt import Prompt
from lesion.data.tokens.examples import Example, Tokens
from lesion.data.tokens.split import mirrors
from lesion.engine.model.model import Model
from lesion.errors import LesionError, quote
from lesion.methods.audit.ablator import is_split
from lesion.methods.audit.options import AuditOptions
from lesion.methods.audit.verdicts import FEWEST
from lesion.methods.common.dataset import Dataset, read_dataset
from lesion.methods.probes.variables import read_labels, read_target
from lesion.stats.seeds import stream

_SECOND = {"resample": ("mean",), "mean": ("resample", "zero"), "zero": ("mean",)}


@dataclass(frozen=True)
class AuditPrompts:
    every_row: Dataset
    """As they were read, with no split."""
    dataset: Dataset
    second: Dataset
    """The same split, under the ablation that `robust` tries."""
    shuffled: Dataset | None
    """The same split, with each prompt given another's counterfactual, where that can be done."""
    group_column: str
    groups: list[str]
    """That column's value in each row. It is empty if there is no such column."""
    held_out_groups: list[str] | None
    needled: list[Example] | None
    """Each row with its needle as its only span."""

    def counts(self, holdout: float) -> tuple[int, int]:
        """How many distinct prompts there are, and how many would give the held-out ones an interval."""
        given = len({example.original for example in self.dataset.examples})
        return given, max(math.ceil(FEWEST / (holdout or 1)), given + 1)


def read_audit_prompts(model: Model, options: AuditOptions) -> AuditPrompts:
    """A column that a check cannot use is refused now, and not after the other checks."""
    named = (options.target, options.group_by, options.needle)
    labels = [columns.normalise(name) for name in named if name is not None]
    every_row = read_dataset(model, options, every_row=True, labels=labels)
    plain, prompts = every_row.distinct(), every_row.source.prompts
    if len({example.original for example in plain.examples}) < 2:
        raise LesionError("An audit needs at least two different prompts, and a few dozen to decide much.")
    column, groups = _groups(prompts, options)
    # A proposed circuit is audited on groups that it has never met.
    apart = groups if not options.circuit and len(set(groups)) > 1 else None
    dataset, second = _split(plain, apart or mirrors(plain.examples, len(prompts)), options)
    held = list(dict.fromkeys(apart[example.row] for example in dataset.held_out)) if apart else []
    needles = _with_needles(prompts, options.needle) if options.wants("retrieval") else None
    if options.target is not None:
        read_target(prompts, labels[0], options.kind, [])
    needled = plain.encoder.examples(needles, []) if needles else None
    return AuditPrompts(every_row, dataset, second, _shuffled(dataset), column, groups, held or None, needled)


def _groups(prompts: Sequence[Prompt], options: AuditOptions) -> tuple[str, list[str]]:
    if options.group_by is not None:
        values = read_labels(prompts, column := columns.normalise(options.group_by)).texts
    elif any((column := columns.TEMPLATE) in prompt.labels for prompt in prompts):
        # Nobody asked for this column, so a gap in it is a group and not an error.
        values = [prompt.labels.get(column, "").strip() or "(blank)" for prompt in prompts]
    else:
        values = []
    if not options.keep_text:  # A template's name is often its text.
        numbers = {value: f"#{number}" for number, value in enumerate(dict.fromkeys(values), 1)}
        values = [numbers[value] for value in values]
    return column, values


def _split(plain: Dataset, groups: Sequence[str], options: AuditOptions) -> tuple[Dataset, Dataset]:
    """Under the audit's ablation, and under the second."""
    holdout, notes = options.holdout, []
    if not is_split(plain.split("zero", holdout, groups)):
        cause = (
            "There are too few prompts on one side of the split" if holdout else "No prompts were held out"
        )
        what = (
            "what takes over was found and measured on the same prompts. That overstates it"
            if options.circuit
            else "the circuit was proposed and audited on the same prompts. That flatters it"
        )
        notes.append(f"{cause}, so {what}.")
        holdout = 0

    def first_usable(*ablations: str) -> Dataset:
        for name in ablations[:-1]:
            try:
                return plain.split(name, holdout, groups)
            except LesionError as error:  # Some pairs cannot be lined up.
                notes.append(f"The {name} ablation could not be used. {error}")
        return plain.split(ablations[-1], holdout, groups)

    # Circuits of edges are found by resampling, from another prompt if need be.
    paired = options.of_edges or plain.source.prompts[0].counterfactual is not None
    by_default = ("resample", "mean") if paired else ("mean",)
    dataset = first_usable(*([options.ablation] if options.ablation else by_default))
    second = first_usable(*_SECOND[dataset.ablation])
    return replace(dataset, warnings=dataset.warnings + notes), second


def _shuffled(dataset: Dataset) -> Dataset | None:
    """A counterfactual is lent only to a prompt of its template whose tokens line up with it."""
    if (dataset.ablation, dataset.reference) != ("resample", "counterfactuals"):
        return None
    shape, pools = attrgetter("template", "alignment"), defaultdict[Hashable, list[Tokens]](list)
    keys = {e.row: (*shape(e), len(e.context), len(e.donor or ())) for e in dataset.examples}
    for example in dataset.examples:
        pools[keys[example.row]].append(example.donor or ())
    lent = {}
    for example in dataset.examples:
        pool = pools[keys[example.row]]
        drawn = (pool[i] for i in stream(dataset.seed, "lender", example.row).integers(len(pool), size=8))
        if donor := next((d for d in drawn if d not in (example.donor, example.context)), None):
            lent[example.row] = replace(example, donor=donor)
    if 2 * len(lent) < len(keys):
        return None
    search, held_out = ([lent.get(e.row, e) for e in side] for side in (dataset.search, dataset.held_out))
    return replace(dataset, search=search, held_out=held_out)


def _with_needles(prompts: Sequence[Prompt], column: str | None) -> list[Prompt] | None:
    """The prompts with the column's text as their only span. None if there is no such column."""
    name = NEEDLE if column is None else columns.normalise(column).removeprefix("span:")
    if not any(name in prompt.spans or name in prompt.labels for prompt in prompts):
        if column is None:
            return None
        raise LesionError(f"The prompts have no column {quote(column)}. It should hold each prompt's needle.")
    if not prompts[0].answers:
        raise LesionError(
            "The retrieval test needs a column named 'answer'. Add one, or pass --skip retrieval."
        )
    needled = []
    for prompt in prompts:
        where = f"The {quote(name)} at {prompt.place}"
        if name not in prompt.spans and name not in prompt.labels:
            raise LesionError(f"{where} is missing. Fill it in or remove the row.")
        span = prompt.spans.get(name) or spans.locate(prompt.text, prompt.labels[name], where)
        needled.append(replace(prompt, spans={NEEDLE: span}))
    return needled
