"""Prompts made ready for a method: tokenised, split, and given their kind of ablation."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from lesion.data import sources, spans, split
from lesion.data.examples import Example, Metric, Scorer
from lesion.data.prompts import Prompt
from lesion.data.tokens import Encoder
from lesion.engine.edits import Mean, Replacement, Resample, Zero
from lesion.engine.means import mean_outputs
from lesion.engine.model import Model
from lesion.engine.runner import Runner
from lesion.errors import LesionError, quote
from lesion.stats.bootstrap import Floats
from lesion.targets import CONTINUATION, Place, Point, Target

# Below this accuracy, the model is taken not to do the task.
COMPETENT = {Metric.LOGIT_DIFFERENCE: 0.65, Metric.LOG_PROBABILITY: 0.25, Metric.KL: 0.0}


@dataclass(frozen=True)
class Study:
    source: sources.PromptSet
    encoder: Encoder
    ablation: str
    search: list[Example]
    held_out: list[Example]
    warnings: list[str]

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
        if self.ablation == "zero":
            return None
        return "prompts" if self.source.prompts[0].counterfactual is None else "counterfactuals"

    def replacement(self, runner: Runner, points: Collection[Point]) -> Replacement:
        if self.ablation == "mean":
            return self.mean(runner, points)
        return Zero() if self.ablation == "zero" else Resample()

    def mean(self, runner: Runner, points: Collection[Point]) -> Mean:
        # Held-out prompts stay out of the mean, as they stay out of the search.
        paired = self.source.prompts[0].counterfactual is not None
        contexts = [Example(e.row, e.donor if paired and e.donor else e.context) for e in self.search]
        return mean_outputs(runner, contexts, points)

    def check_place(self, place: Place) -> None:
        """Refuse a position or a span that some prompt lacks."""
        names = [name for name, _ in self.search[0].spans]
        shortest = min(self.search + self.held_out, key=lambda example: len(example.context))
        size = len(shortest.context)
        for part in place or ():
            if isinstance(part, int) and not -size <= part < size:
                raise LesionError(
                    f"There is no position {part} at {self.source.prompts[shortest.row].place}, which has "
                    f"{size} token{'s' * (size > 1)}. Positions count from 0, or back from -1."
                )
            if isinstance(part, str) and part not in (*names, CONTINUATION):
                known = f"Theirs are: {', '.join(names)}." if names else f"Add a column named span:{part}."
                last = " The last token is @-1." * (part == "end")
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

    def cautions(self, accuracy: float, *, grouped: bool = False) -> Iterator[str]:
        """`accuracy` is the intact model's. With `grouped`, the intervals allow for repeats."""
        yield from self.warnings
        examples = self.examples
        repeats = len(examples) - len({(e.context, e.answers, e.wrong_answers) for e in examples})
        if repeats > 0.1 * len(examples) and not grouped:
            yield (
                f"{repeats} of the {len(examples)} prompts repeat another. "
                "The intervals count them as new evidence, and so are too narrow."
            )
        if accuracy < COMPETENT[self.search[0].answer_metric]:
            yield (
                f"The intact model gets only {accuracy:.0%} of these prompts right, "
                "so there may be no behaviour to explain."
            )

    def settings(self, task: str | None, metric: str | Scorer | None) -> dict[str, Any]:
        """What every result records about its prompts."""
        return {
            "task": task,
            "prompts": self.source.path,
            "ablation": self.ablation,
            "reference": self.reference,
            "metric": Metric.CUSTOM.value if callable(metric) else metric,
            "chat": self.encoder.chat,
            "bos": self.encoder.bos,
        }

    def table(self, *, keep_text: bool) -> pd.DataFrame:
        """One row a prompt. Lists are written as JSON."""

        def listed(values: object) -> str:
            return json.dumps(values, ensure_ascii=False)

        held = {example.row for example in self.held_out}
        rows = []
        for example, prompt in zip(self.examples, self.source.prompts, strict=True):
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


def prepare(
    model: Model,
    prompts: sources.PromptsLike | sources.PromptSet | None,
    task: str | None,
    *,
    ablation: str,
    holdout: float,
    bos: bool,
    seed: int,
    chat: bool = False,
    metric: str | Scorer | None = None,
    groups: Sequence[str] | None = None,
) -> Study:
    """`groups` has one for each prompt. Each then stays on one side of the split."""
    sources.check_choice(prompts, task)
    encoder = Encoder(model.tokenizer, bool(bos), model.max_tokens, model.anatomy.vocabulary, bool(chat))
    if prompts is None:
        source = sources.task_prompts(str(task), seed, encoder.raw)
    else:
        source = sources.read_prompts(prompts)
    warnings = list(source.warnings)
    examples = _scored_by(encoder.examples(source.prompts, warnings, built_in=prompts is None), metric)
    if ablation == "resample":
        examples = [
            _aligned(example, prompt) for example, prompt in zip(examples, source.prompts, strict=True)
        ]
        if uneven := [example.row for example in examples if example.alignment]:
            warnings.append(
                f"In {len(uneven)} of the pairs (first at {source.prompts[uneven[0]].place}), a span changes "
                "length, so the two were lined up by their spans. A patch there also carries the "
                "counterfactual's position."
            )
    search, held_out = split.hold_out(examples, holdout, seed, groups)
    if ablation != "zero" and examples[0].donor is None:
        if len({example.context for example in search}) < 2:
            raise LesionError(
                f"The {ablation} ablation needs a 'counterfactual' column, or at least two different "
                "prompts to search on. With one, it would change nothing."
            )
        if ablation == "resample":
            search, held_out = (split.with_donors(part, search, seed) for part in (search, held_out))
            if len({tuple(own[-1] - len(e.context) for _, own in e.spans) for e in examples}) > 1:
                warnings.append(
                    "With no counterfactuals, each prompt is resampled from another, lined up at their ends. "
                    "A span then need not get the other prompt's span."
                )
    study = Study(source, encoder, ablation, search, held_out, warnings)
    study.check_room(0)
    return study


def _scored_by(examples: list[Example], metric: str | Scorer | None) -> list[Example]:
    if callable(metric):
        return [replace(example, scorer=metric) for example in examples]
    if metric == Metric.KL:
        return [replace(example, answers=(), wrong_answers=()) for example in examples]
    if metric == Metric.LOG_PROBABILITY:
        examples = [replace(example, wrong_answers=()) for example in examples]
    if metric is not None and examples[0].metric != metric:
        column = "wrong_answer" if examples[0].answers else "answer"
        raise LesionError(f"The metric {metric} needs a column named {column!r}.")
    return examples


def _aligned(example: Example, prompt: Prompt) -> Example:
    if (found := spans.aligned(example)) is None:
        raise LesionError(
            f"The prompt at {prompt.place} has {len(example.context)} tokens and its counterfactual has "
            f"{len(example.donor or ())}. Reword one, or use the mean ablation, or name all that differs in "
            "span:NAME columns, with unchanged text between any two that change."
        )
    return found


def check_finite(values: Floats) -> None:
    if not np.isfinite(values).all():
        raise LesionError(
            "The metric or its gradient is not finite. Use float32, and check any function of your own."
        )
