"""Prompts made ready for a method: tokenised, split, and given their kind of ablation."""

import json
from dataclasses import dataclass

import pandas as pd

from lesion.data import sources, split
from lesion.data.examples import Example, Metric
from lesion.data.tokens import Encoder
from lesion.engine.edits import Replacement, Resample, Zero
from lesion.engine.model import Model
from lesion.engine.replacements import mean_outputs
from lesion.engine.runner import Runner
from lesion.errors import LesionError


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

    def replacement(self, runner: Runner) -> Replacement:
        if self.ablation == "mean":
            # Held-out prompts stay out of the mean, as they stay out of the search.
            return mean_outputs(runner, [Example(e.row, e.donor or e.context) for e in self.search])
        return Zero() if self.ablation == "zero" else Resample()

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
                    "answer_tokens": listed([self.encoder.pieces(a) for a in example.answers]),
                    "wrong_answer_tokens": listed([self.encoder.pieces(a) for a in example.wrong_answers]),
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
) -> Study:
    sources.check_choice(prompts, task)
    encoder = Encoder(model.tokenizer, bos, model.max_tokens, model.anatomy.vocabulary)
    if prompts is None:
        source = sources.task_prompts(str(task), seed, encoder.count)
    else:
        source = sources.read_prompts(prompts)
    warnings = list(source.warnings)
    examples = encoder.examples(source.prompts, warnings)
    repeats = len(examples) - len({(e.context, e.answers, e.wrong_answers) for e in examples})
    if repeats > 0.1 * len(examples):
        warnings.append(
            f"{repeats} of the {len(examples)} prompts repeat another. "
            "The intervals count them as new evidence, and so are too narrow."
        )

    search, held_out = split.hold_out(examples, holdout, seed)
    if ablation == "resample" and examples[0].donor is not None:
        _check_pairs(examples, source)
    elif ablation != "zero" and examples[0].donor is None:
        if len({example.context for example in search}) < 2:
            raise LesionError(
                f"The {ablation} ablation needs a 'counterfactual' column, or at least two different "
                "prompts to search on. With one, it would change nothing."
            )
        if ablation == "resample":
            search, held_out = (split.with_donors(part, search, seed) for part in (search, held_out))
    return Study(source, encoder, ablation, search, held_out, warnings)


def _check_pairs(examples: list[Example], source: sources.PromptSet) -> None:
    for example, prompt in zip(examples, source.prompts, strict=True):
        if example.donor is not None and len(example.donor) != len(example.context):
            raise LesionError(
                f"The prompt at {prompt.place} has {len(example.context)} tokens and its counterfactual has "
                f"{len(example.donor)}. Resampling needs them equal: reword one, or use the mean ablation."
            )
