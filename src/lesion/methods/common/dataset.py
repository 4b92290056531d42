"""Prompts made ready for a method: tokenised, split, and given their kind of ablation."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from lesion.data.prompts import sources
from lesion.data.prompts.chat import any_messages
from lesion.data.prompts.prompt import Prompt
from lesion.data.tokens import alignment, split
from lesion.data.tokens.encoder import Encoder
from lesion.data.tokens.examples import Example, Metric, Scorer
from lesion.engine.forward.edits import Mean, Replacement, Resample, Zero
from lesion.engine.forward.runner import Runner
from lesion.engine.measure.means import mean_outputs
from lesion.engine.model.model import Model
from lesion.errors import LesionError, quote
from lesion.methods.common import reading
from lesion.methods.common.options import PromptOptions
from lesion.methods.common.part import PartialResult
from lesion.methods.common.text import encoder_of
from lesion.stats.bootstrap import Floats
from lesion.units import CONTINUATION, HookPoint, Place, Target, split_span

# Below this accuracy, the model is taken not to do the task.
COMPETENT = {Metric.LOGIT_DIFFERENCE: 0.65, Metric.LOG_PROBABILITY: 0.25, Metric.KL: 0.0}


@dataclass(frozen=True)
class Dataset:
    """Prompts as token ids. `read_dataset` puts all of them in `search`, and `split` holds some out."""

    source: sources.PromptSet
    encoder: Encoder
    seed: int
    search: list[Example]
    held_out: list[Example]
    warnings: list[str]
    labels: Collection[str] = ()
    """Columns that the method reads, and that so hold no answer or counterfactual."""
    ablation: str = "zero"
    repeats: Collection[int] = ()
    """The rows that repeat an earlier one."""

    def distinct(self) -> "Dataset":
        """Without the repeats."""
        warning = f"{len(self.repeats):,} of the rows repeat another, and were left out."
        search = [example for example in self.search if example.row not in self.repeats]
        return replace(
            self, search=search, warnings=self.warnings + [warning] * bool(self.repeats), repeats=()
        )

    def split(self, ablation: str, holdout: float = 0, groups: Sequence[str] | None = None) -> "Dataset":
        """Hold out a share of the prompts, and give each prompt the donor that the ablation needs.

        `groups` has one for each row of the input. Each group then stays on one side of the split.
        """
        examples, prompts, warnings = self.search, self.source.prompts, list(self.warnings)
        if ablation != "zero":
            self.source.check_read(["counterfactual"], self.labels)
        if ablation == "resample":
            examples = [_aligned(example, prompts[example.row]) for example in examples]
            if uneven := [example.row for example in examples if example.alignment]:
                warnings.append(
                    f"In {len(uneven)} of the pairs (first at {prompts[uneven[0]].place}), a part changes "
                    "length, so the two were lined up around it. A patch of that part has no exact match in "
                    "the other text, and may restore less. Pairs of equal length avoid this."
                )
        search, held = split.hold_out(examples, holdout, self.seed, groups)
        if ablation != "zero" and examples[0].donor is None:
            if not split.donor_pool(search):
                raise LesionError(
                    f"The {ablation} ablation needs a 'counterfactual' column, or at least two different "
                    "prompts to search on. With one, it would change nothing."
                    + " A minimal pair's prompt is what its sentences start with."
                    * prompts[0].whole_sentences
                )
            if ablation == "resample":
                search, held = (split.with_donors(side, search, self.seed) for side in (search, held))
        dataset = replace(self, search=search, held_out=held, warnings=warnings, ablation=ablation)
        dataset.check_room(0)
        return dataset

    @property
    def examples(self) -> list[Example]:
        """All of them, in the input's order."""
        return sorted(self.search + self.held_out, key=lambda example: example.row)

    @property
    def metric(self) -> Metric:
        return self.search[0].metric

    @property
    def reference(self) -> str | None:
        """Where replacement values come from."""
        if self.ablation not in ("mean", "resample"):
            return None
        return "prompts" if self.source.prompts[0].counterfactual is None else "counterfactuals"

    def replacement(self, runner: Runner, points: Collection[HookPoint]) -> Replacement:
        if self.ablation == "mean":
            return self.mean(runner, points)
        return Zero() if self.ablation == "zero" else Resample()

    def mean(self, runner: Runner, points: Collection[HookPoint]) -> Mean:
        # Held-out prompts stay out of the mean, as they stay out of the search.
        paired = self.source.prompts[0].counterfactual is not None
        return mean_outputs(runner, self.search, points, paired=paired)

    def check_place(self, place: Place) -> None:
        """Refuse a position or a span that some prompt lacks."""
        turns = (
            name for name, _ in self.search[0].turns if all(name in dict(e.turns) for e in self.examples)
        )
        names = list(dict.fromkeys([*(name for name, _ in self.search[0].spans), *turns])) if place else []
        shortest = min(self.search + self.held_out, key=lambda example: len(example.context))
        size = len(shortest.context)
        for part in place or ():
            if isinstance(part, int) and not -size <= part < size:
                raise LesionError(
                    f"There is no position {part} at {self.source.prompts[shortest.row].place}, which has "
                    f"{size} token{'s' * (size > 1)}. Positions count from 0, or back from -1."
                )
            if isinstance(part, str) and (part := split_span(part)[0]) not in (*names, CONTINUATION):
                known = f"Theirs are: {', '.join(names)}." if names else f"Add a column named span:{part}."
                last = " The last token is @-1." * (part == "end")
                last += " Turns are named in messages, and with --chat." * (part in ("user", "assistant"))
                raise LesionError(f"The prompts have no span {quote(part)}. {known}{last}")

    def check_target(self, target: Target, *, generating: bool = False) -> None:
        """Refuse a target that no token of any prompt would reach."""
        self.check_place(target.at)
        self.check_place(target.keys)
        examples = [replace(e, after=(0,)) for e in self.search] if generating else self.search
        if not all(any(e.positions(place) for e in examples) for place in (target.at, target.keys)):
            raise LesionError(
                f"No token follows these prompts, so {target} would do nothing. `{CONTINUATION}` is for "
                "generating, or for answers of several tokens."
            )
        if target.keys and not any(e.attends(target.at, target.keys) for e in examples):
            raise LesionError(f"There is no route {target}: its keys come after its queries.")

    def check_room(self, new_tokens: int) -> None:
        """Refuse a prompt, or its donor, that leaves no room for its answer or for this many new tokens."""
        limit = self.encoder.max_tokens
        for example in self.search + self.held_out:
            donor = example.donor if self.ablation == "resample" else None
            after = new_tokens - 1 if new_tokens else example.length - len(example.context)
            if limit and max(len(example.context), len(donor or ())) + after > limit:
                who = self.source.prompts[example.row].place + ", or its donor," * bool(donor)
                what = f"{new_tokens:,} new tokens" if new_tokens else "its answer"
                raise LesionError(
                    f"The prompt at {who} leaves no room for {what} in the model's context of {limit:,}. "
                    "Shorten it."
                )

    def part(self, accuracy: float = 1) -> PartialResult:
        """What every result records about its prompts. `accuracy` is the intact model's."""
        metric = self.search[0].answer_metric
        poor = (
            f"In the intact model, the {metric.accuracy_label} on only {accuracy:.0%} of these prompts, "
            "so there may be no behaviour to explain."
        )
        return PartialResult(
            warnings=self.warnings + [poor] * (accuracy < COMPETENT[metric]),
            settings={"ablation": self.ablation, "reference": self.reference, "chat": self.encoder.chat},
            inputs={"prompts": self.source.digest},
        )

    def table(self, *, keep_text: bool) -> pd.DataFrame:
        """One row a prompt. Lists are written as JSON."""

        def listed(values: object) -> str:
            return json.dumps(values, ensure_ascii=False)

        held = {example.row for example in self.held_out}
        rows = []
        for example in self.examples:
            prompt = self.source.prompts[example.row]
            row = {"row": example.row, "held_out": example.row in held, "n_tokens": len(example.context)}
            text = {}
            if keep_text:
                text = {
                    "prompt": prompt.text,
                    "counterfactual": prompt.counterfactual or "",
                    "token_ids": listed(example.context),
                    "tokens": listed(self.encoder.pieces(example.context)),
                    "counterfactual_tokens": listed(
                        self.encoder.pieces(example.donor or ()) if prompt.counterfactual else []
                    ),
                    "answer_tokens": listed([self.encoder.pieces(a) for a in example.answers]),
                    "wrong_answer_tokens": listed([self.encoder.pieces(a) for a in example.wrong_answers]),
                    "spans": listed(dict(example.spans)),
                } | {f"label:{name}": value for name, value in prompt.labels.items()}
            rows.append(row | text)
        return pd.DataFrame(rows).fillna("")


def read_dataset(
    model: Model,
    options: PromptOptions,
    *,
    every_row: bool = False,
    scored: bool = True,
    labels: Collection[str] = (),
) -> Dataset:
    """Tokenise the prompts, and refuse those that only the model can tell are wrong.

    A row that repeats another is left out, unless `every_row`. A column that may hold answers is refused if
    the prompts are `scored`, unless it is one of the `labels` that the caller reads.
    """
    encoder = encoder_of(model, bos=options.bos, chat=options.chat)
    source = options.source or sources.task_prompts(str(options.task), options.seed, encoder.raw)
    chat, judge = options.chat or any_messages(source.prompts), reading.judge(model) if scored else None
    encoder, warnings = replace(encoder, chat=chat, judge=judge), list(source.warnings)
    built_in, by_answers = options.source is None, scored and options.metric is None
    if by_answers:
        source.check_read(["answer", "wrong_answer"], labels)
    examples = split.with_copies(
        encoder.examples(source.prompts, warnings, built_in=built_in), source.prompts
    )
    if scored:
        reading.check_ids(encoder, source, examples)
    if by_answers:
        reading.check_labels(encoder, source, examples, labels)
    kept = examples if built_in else split.without_repeats(examples)
    repeats = {example.row for example in examples} - {example.row for example in kept}
    examples = _scored_by(examples, options.metric)
    dataset = Dataset(source, encoder, options.seed, examples, [], warnings, labels, repeats=repeats)
    dataset.check_room(0)
    return dataset if every_row else dataset.distinct()


def _scored_by(examples: list[Example], metric: str | Scorer | None) -> list[Example]:
    if callable(metric):
        return [replace(example, scorer=metric) for example in examples]
    if metric == Metric.KL:
        return [replace(example, answers=(), wrong_answers=()) for example in examples]
    if metric == Metric.LOG_PROBABILITY:
        examples = [replace(example, wrong_answers=()) for example in examples]
    if metric is not None and examples[0].metric != metric:
        column = "wrong_answer" if examples[0].answers else "answer"
        raise LesionError(
            f"The metric {metric} needs a column named {column!r}, or one given by --columns {column}=NAME."
        )
    return examples


def _aligned(example: Example, prompt: Prompt) -> Example:
    if (found := alignment.aligned(example)) is None:
        raise LesionError(
            f"The prompt at {prompt.place} has {len(example.context)} tokens and its counterfactual has "
            f"{len(example.donor or ())}. It is not clear which tokens stand for which. Use the mean "
            "ablation, or reword one, or put each part that differs in a span:NAME column of its own, with "
            "unchanged text between any two. If the first word differs, pass --bos."
        )
    return found


def check_finite(values: Floats) -> None:
    if not np.isfinite(values).all():
        raise LesionError(
            "The metric or its gradient is not finite. Use float32, and check any function of your own."
        )
