"""The entry point: prepare, search, check, and gather the result."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
import pandas as pd

from lesion.data.examples import Scorer
from lesion.data.sources import PromptSet, PromptsLike
from lesion.engine import sweep
from lesion.engine.edits import INTACT, ablate
from lesion.engine.loading import refreshed
from lesion.engine.model import Model
from lesion.engine.runner import running
from lesion.engine.work import Trial
from lesion.errors import LesionError
from lesion.methods import options
from lesion.methods.backups import finding
from lesion.methods.backups.knockout import knock_out
from lesion.methods.backups.primaries import propose_primaries
from lesion.methods.backups.scoring import Gains, score_columns
from lesion.methods.backups.search import Search, summarise_agreement
from lesion.methods.study import check_finite, prepare
from lesion.progress import Progress
from lesion.results.provenance import provenance
from lesion.results.result import Result
from lesion.targets import Kind
from lesion.units import Head, HeadLike, parse_heads


def find_backups(
    model: Model,
    prompts: PromptsLike | PromptSet | None = None,
    *,
    task: str | None = None,
    primary: str | Iterable[HeadLike] | None = None,
    ablation: Literal["zero", "mean", "resample"] = "zero",
    exact: bool = False,
    holdout: float = 0.25,
    min_gain: float = 1.25,
    metric: str | Scorer | None = None,
    chat: bool = False,
    bos: bool = False,
    keep_text: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """Find the heads that take over when the primary heads are removed.

    Each other head is ablated twice, in the intact model and without the primaries, and scored by how
    far the next-token distribution moves. A backup moves it more the second time. The score has no
    sign, so a knock-out on held-out prompts then tests whether these heads help the answer. Heads
    that cover for each other completely are missed, since removing one of them still changes nothing.

    Args:
        model: From `lesion.load` or `lesion.wrap`.
        prompts: A file, a DataFrame, or an iterable of strings or records. The columns are `prompt`
            and, optionally, `answer`, `wrong_answer` and `counterfactual`.
        task: A built-in task, in place of `prompts`, such as `ioi`.
        primary: The heads to remove, such as `["L9H9", "L9H6"]`. By default, up to three that write
            the answer most directly.
        ablation: What replaces a head's output: zeros, its mean, or its value on another prompt.
        exact: Measure every head, instead of screening with gradients and verifying the leaders.
        holdout: The share of prompts kept for the knock-out. 0 skips it.
        min_gain: A backup's gain must exceed the typical head's by this factor.
        metric: As in `lesion.sweep`. It decides the knock-out and the proposed primaries, not the ranking.
        chat: Write the prompts in the tokenizer's chat template.
        bos: Start each prompt with a BOS token, if the tokenizer does not.
        keep_text: False keeps the prompts' text, tokens and labels out of the result.
        seed: Fixes the built-in prompts, the split and every random draw.
        progress: Report progress on stderr.

    Raises:
        LesionError: For bad input, with its cause.
    """
    model = refreshed(model)
    options.check_shared(ablation=ablation, holdout=holdout, seed=seed, metric=metric)
    options.check_min_gain(min_gain)
    given = None if primary is None else _check_primary(model, parse_heads(primary))
    seed, shown = int(seed), Progress(shown=progress)
    study = prepare(
        model, prompts, task, ablation=ablation, holdout=holdout, bos=bos, seed=seed, chat=chat, metric=metric
    )

    extra_tables = {}
    with running(model) as runner:
        replacement = study.replacement(runner, model.points(Kind.HEADS))
        heads = given
        if heads is None:
            heads, extra_tables["proposal"] = propose_primaries(
                runner, study.search, replacement, seed, shown
            )
        search = Search(
            runner, study.search, heads, replacement, min_gain=min_gain, seed=seed, progress=shown
        )
        if exact:
            search.measure_all()
        else:
            search.screen_and_verify()
        gains = search.gains()
        backups = [search.candidates[index] for index in gains.order if gains.clears[index]]
        held_out = sweep.measure(runner, study.held_out, [Trial(INTACT), Trial(ablate(heads, replacement))])
        check = knock_out(runner, study.held_out, heads, backups, replacement, seed, shown)

    by_row = np.argsort([example.row for example in study.search + study.held_out])
    values = np.hstack([search.states.metric, held_out.metric])[:, by_row]
    accuracy = np.hstack([search.states.correct, held_out.correct]).mean(1)
    check_finite(values)
    if (agreement := search.agreement()) is not None:
        extra_tables["screen"] = agreement
    opposing = search.opposing()
    summary = {
        "backups": [str(head) for head in backups],
        "opposing": [str(head) for head in backups if head in opposing],
        "primary": [str(head) for head in heads],
        "primary_proposed": given is None,
        "metric": study.metric.value,
        "metric_clean": float(values[0].mean()),
        "metric_without_primary": float(values[1].mean()),
        "accuracy_clean": float(accuracy[0]),
        "accuracy_without_primary": float(accuracy[1]),
        "n_prompts": len(study.source.prompts),
        "n_held_out": len(study.held_out),
        "primary_energy": search.primary_energy,
        "energy_floor": gains.floor,
        "typical_ratio": gains.typical,
        "gain_threshold": gains.threshold,
        "outlier_gain": gains.ordinary,
        "screen": None if agreement is None else summarise_agreement(agreement),
        "knockout": check.summary,
    }
    about_model = model.describe()
    prompt_table = study.table(keep_text=keep_text).assign(
        metric_clean=values[0], metric_without_primary=values[1]
    )
    tables = {"scores": _scores(search, gains), **check.tables, **extra_tables, "prompts": prompt_table}
    return Result(
        kind="backups",
        summary={"finding": finding.describe(summary)} | summary,
        settings=study.settings(task, metric)
        | {
            "primary": None if given is None else summary["primary"],
            "exact": bool(exact),
            "holdout": float(holdout),
            "min_gain": float(min_gain),
            "keep_text": bool(keep_text),
            "seed": seed,
        },
        provenance=provenance(about_model, {"prompts": study.source.digest}, seed),
        warnings=[
            *study.cautions(accuracy[0]),
            *finding.cautions(summary, tables, about_model["dtype"]),
            *check.warnings,
        ],
        tables=tables,
        arrays={
            "single": search.energies[0, gains.order],
            "conditional": search.energies[1, gains.order],
            "heads": np.array([(head.layer, head.index) for head in search.candidates])[gains.order],
            "rows": np.array([example.row for example in study.search], dtype=np.int64),
        },
    )


def _check_primary(model: Model, heads: list[Head]) -> list[Head]:
    if not heads:
        raise LesionError(
            "The list of primary heads is empty. Name some, or leave it out to have them proposed."
        )
    model.check_heads(heads)
    if len(heads) == len(model.heads):
        raise LesionError("Every head is a primary, so none is left to be a backup.")
    return heads


def _scores(search: Search, gains: Gains) -> pd.DataFrame:
    """One row a candidate, best first."""
    table = score_columns(search.energies[0], search.energies[1], gains, search.bootstrap).assign(
        unit=[str(head) for head in search.candidates],
        rank=np.argsort(gains.order) + 1,
        exact=search.exact,
        backup=gains.clears,
        effect_single=search.effects[0].mean(1),
        effect_conditional=search.effects[1].mean(1),
    )
    first = ["unit", "rank", "single", "conditional", "growth", "ratio", "exact", "gain", "backup"]
    return table[first + [name for name in table if name not in first]].sort_values("rank", ignore_index=True)
