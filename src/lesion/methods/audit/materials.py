"""The prompts of an audit: their groups, their split, and two kinds of ablation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from lesion.data.files import columns
from lesion.data.tokens.examples import Example
from lesion.errors import LesionError
from lesion.methods.audit.bench import is_split
from lesion.methods.common.dataset import Dataset
from lesion.methods.probes.variables import cells

_SECOND = {"resample": ("mean",), "mean": ("resample", "zero"), "zero": ("mean",)}


@dataclass(frozen=True)
class Materials:
    dataset: Dataset
    second: Dataset
    """The same split, under the ablation that `robust` tries."""
    groups: tuple[str, list[str]] | None
    """A column's name, and its value in each row."""
    held_out_groups: list[str] | None


def gather(
    prepare: Callable[..., Dataset],
    plain: Dataset,
    ablation: str | None,
    holdout: float,
    group_by: str | None,
    proposed: bool,
    keep_text: bool,
) -> Materials:
    """`plain` holds all the prompts, with no split."""
    prompts = plain.source.prompts
    if len({example.original for example in plain.examples}) < 2:
        raise LesionError("An audit needs at least two different prompts, and a few dozen to decide much.")
    column = None if group_by is None else columns.normalise(group_by)
    values = None if column is None else cells(prompts, column)
    if column is None and any(columns.TEMPLATE in prompt.labels for prompt in prompts):
        # Nobody asked for this column, so a gap in it is a group and not an error.
        column, values = (
            columns.TEMPLATE,
            [own.labels.get(columns.TEMPLATE, "").strip() or "(blank)" for own in prompts],
        )
    if values and not keep_text:  # A template's name is often its text.
        numbers = {value: f"#{number}" for number, value in enumerate(dict.fromkeys(values), 1)}
        values = [numbers[value] for value in values]
    # A proposed circuit is audited on groups that it has never met.
    apart = values if proposed and values and len(set(values)) > 1 else None
    notes, prepare = [], partial(prepare, groups=apart or _mirrors(plain.examples, len(prompts)))
    if not is_split(split := prepare(ablation="zero", holdout=holdout)):
        cause = (
            "No prompts were held out"
            if not holdout
            else "There are too few prompts on one side of the split"
        )
        what = (
            "the circuit was proposed and audited on the same prompts. That flatters it"
            if proposed
            else "what takes over was found and measured on the same prompts. That overstates it"
        )
        notes.append(f"{cause}, so {what}.")
        holdout, apart = 0, None

    def first(*ablations: str) -> Dataset:
        for name in ablations[:-1]:
            try:
                return prepare(ablation=name, holdout=holdout)
            except LesionError as error:  # Some pairs cannot be lined up.
                notes.append(f"The {name} ablation could not be used. {error}")
        return prepare(ablation=ablations[-1], holdout=holdout)

    paired = prompts[0].counterfactual is not None
    dataset = first(*((ablation,) if ablation else ("resample", "mean") if paired else ("mean",)))
    second = first(*_SECOND[dataset.ablation])
    held = list(dict.fromkeys(apart[example.row] for example in split.held_out)) if apart else None
    dataset = replace(dataset, warnings=[*dataset.warnings, *dict.fromkeys(notes)])
    return Materials(dataset, second, (column, values) if column and values else None, held)


def _mirrors(examples: Sequence[Example], n_rows: int) -> list[str]:
    """A label for each row, shared by a pair and its reverse, since the one gives the other away."""
    pairs = {(example.context, example.donor): example.row for example in reversed(examples)}
    labels = {
        own.row: min(pairs[own.context, own.donor], pairs.get((own.donor or (), own.context), own.row))
        for own in examples
    }
    return [str(labels.get(row)) for row in range(n_rows)]
