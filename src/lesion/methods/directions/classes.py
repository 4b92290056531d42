"""The texts whose activations are compared: each with its class, and its side of the split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from lesion.data.files import columns
from lesion.data.tokens import alignment
from lesion.data.tokens.examples import Example, shared_start
from lesion.data.tokens.split import mirrors
from lesion.errors import LesionError, quote
from lesion.methods.common.dataset import Dataset
from lesion.methods.directions.options import DAS, DirectionOptions
from lesion.methods.probes import split, variables
from lesion.stats.ridge import Indices
from lesion.stats.seeds import stream

LABELLED, PAIRED, CONTRAST = "labelled", "paired", "contrast"
"""The classes are a column's, or prompts and their counterfactuals, or answers and wrong answers."""
REPLY = "reply"
"""In a contrast, the span of an answer's tokens from the first that the other answer lacks."""
FEWEST = 8
"""Prompts on each side of the split."""
_MOST, _TEMPLATES = 2048, 4


@dataclass(frozen=True)
class Classes:
    """The arrays are [texts], and each text's `row` is its place in them. The order is random."""

    mode: str
    dataset: Dataset
    names: list[str]
    texts: list[Example]
    levels: Indices
    """Each text's class."""
    held: NDArray[np.bool_]
    rows: Indices
    """Those of the input."""
    partners: Indices
    """The text of another class that differs from it least, where the input says so. Else −1."""

    def side(self, *, held: bool) -> Indices:
        return np.flatnonzero(self.held == held)


def read_classes(dataset: Dataset, options: DirectionOptions) -> Classes:
    first = dataset.search[0]
    if len({example.original for example in dataset.search}) < 2 * FEWEST:
        raise LesionError(
            f"There are too few prompts: {len({e.original for e in dataset.search})} different ones, where "
            f"finding a direction and testing it need {2 * FEWEST}. Give about a hundred."
        )
    if options.target is not None:
        return _labelled(dataset, options, options.target)
    if first.donor is None and not first.wrong_answers:
        raise LesionError(
            "Say what the direction should tell apart. Name a column of classes with --target, or give each "
            "prompt a counterfactual, or an answer and a wrong answer."
        )
    if first.donor is None and (options.method == DAS or options.at):
        raise LesionError(
            "Contrast pairs are read at their answers, and have no donors to train on. Leave out --at and "
            "--method das, or name a column of classes with --target."
        )
    groups = _groups(dataset, options) or _by_pair(dataset)
    dataset = _limited(dataset.split("zero" if first.donor is None else "resample", options.holdout, groups))
    examples = _shuffled(dataset.examples, options.seed)
    texts = [text for e in examples for text in (_replies(e) if first.donor is None else _sides(e))]
    mode, names = (
        (PAIRED, ["counterfactual", "prompt"]) if first.donor else (CONTRAST, ["wrong answer", "answer"])
    )
    places, rows = np.arange(len(texts)), np.repeat([example.row for example in examples], 2)
    return _numbered(mode, dataset, names, texts, places % 2, rows, places ^ 1)


def _numbered(
    mode: str, dataset: Dataset, names: list[str], texts: Sequence[Example], *arrays: Indices
) -> Classes:
    levels, rows, partners = arrays
    # Copies of a prompt are one piece of evidence, and so are the two texts of a pair.
    numbered = [replace(x, row=i, copies=x.original, donor=None, alignment=None) for i, x in enumerate(texts)]
    held = np.isin(rows, [example.row for example in dataset.held_out])
    return Classes(mode, dataset, names, numbered, levels, held, rows, partners)


def _shuffled(examples: Sequence[Example], seed: int) -> list[Example]:
    return sorted(examples, key=lambda example: stream(seed, "order of prompts", example.row).random())


def _groups(dataset: Dataset, options: DirectionOptions) -> list[str] | None:
    """By row of the input: the user's groups, or else the templates if there are enough of them."""
    prompts = dataset.source.prompts
    if options.group_by:
        return variables.read_labels(prompts, options.group_by).texts
    templates = [prompt.labels.get(columns.TEMPLATE, "") for prompt in prompts]
    return templates if len(set(templates)) >= _TEMPLATES else None


def _by_pair(dataset: Dataset) -> list[str]:
    """By row of the input, a label for rows that give each other away, by their texts or their answers."""
    prompts = dataset.source.prompts
    answers = [str(sorted(map(str, prompt.answers + prompt.wrong_answers))) for prompt in prompts]
    # A few answers that all rows share, such as (A) and (B), give nothing away.
    varied = dataset.search[0].donor is None and len(set(answers)) >= FEWEST
    return answers if varied else mirrors(dataset.search, len(prompts))


def _limited(dataset: Dataset) -> Dataset:
    sizes = [len({example.original for example in side}) for side in (dataset.search, dataset.held_out)]
    if min(sizes) < FEWEST:
        raise LesionError(
            f"There are too few prompts: {sizes[0]} to find the direction and {sizes[1]} to test it, where "
            f"each needs {FEWEST}. Give about a hundred, or change --holdout or --group-by."
        )
    search, held_out = (_shuffled(side, dataset.seed)[:_MOST] for side in (dataset.search, dataset.held_out))
    left = len(dataset.examples) - len(search) - len(held_out)
    warning = f"At most {_MOST:,} prompts are used on each side of the split, so {left:,} were left out."
    return replace(
        dataset, search=search, held_out=held_out, warnings=dataset.warnings + [warning] * bool(left)
    )


def _sides(example: Example) -> tuple[Example, Example]:
    """The counterfactual, whose right answer is the prompt's wrong one; and the prompt."""
    other = replace(alignment.swapped(example), denoising=False)
    if not example.wrong_answers:  # Then nothing says what the counterfactual's answer is.
        other, example = replace(other, answers=()), replace(example, answers=())
    return replace(other, answers=other.wrong_answers, wrong_answers=other.answers), example


def _replies(example: Example) -> tuple[Example, Example]:
    """The prompt followed by its wrong answer, and by its answer."""
    both = example.wrong_answers[0], example.answers[0]
    start = len(example.context) + min(shared_start(*both), min(map(len, both)) - 1)
    wrong, right = (
        replace(example, after=own, spans=((REPLY, (*range(start, len(example.context) + len(own)),)),))
        for own in both
    )
    return wrong, right


def _labelled(dataset: Dataset, options: DirectionOptions, column: str) -> Classes:
    examples, prompts = dataset.search, [dataset.source.prompts[e.row] for e in dataset.search]
    target = variables.read_classes(prompts, column)
    texts = variables.read_labels(prompts, column).texts
    names = [texts[first] for first in np.unique(target.levels, return_index=True)[1]]
    by_row = dict(zip((example.row for example in examples), target.levels.tolist(), strict=True))

    def lacking(held: NDArray[np.bool_]) -> set[int]:
        return {level for side in (held, ~held) for level in {*range(len(names))} - {*target.levels[side]}}

    templated = _groups(dataset, options) is not None and column != columns.TEMPLATE
    # Templates may go with the classes, and then cannot be held out whole.
    for group_by in [options.group_by] if options.group_by else [columns.TEMPLATE] * templated + [None]:
        _, held = split.held_out(prompts, target, group_by, options.holdout, options.seed)
        if not (missing := lacking(held)):
            break
    else:
        raise LesionError(
            f"The class {quote(names[min(missing)])} is on only one side of the split. Add prompts of that "
            "class, or change --holdout or --group-by."
        )
    dataset = _limited(
        replace(dataset, search=[*compress(examples, ~held)], held_out=[*compress(examples, held)])
    )
    examples = _shuffled(dataset.examples, options.seed)
    places = {example.context: place for place, example in enumerate(examples)}
    levels, rows = np.array([by_row[e.row] for e in examples]), np.array([e.row for e in examples])
    partners = np.array([places.get(example.donor or (), -1) for example in examples])
    names = names if options.keep_text else [f"#{number + 1}" for number in range(len(names))]
    return _numbered(LABELLED, dataset, names, examples, levels, rows, partners)
