"""Indirect objects: the rankings of GPT-2's documented backups, and the causal checks."""

from dataclasses import replace

import numpy as np
import pandas as pd

from lesion import find_backups
from lesion.data.tokens.examples import Example, Reading
from lesion.engine.forward.edits import CLEAN, INTACT, Zero, ablate
from lesion.engine.forward.runner import running
from lesion.engine.model.model import Model
from lesion.methods.backups import mechanism
from lesion.methods.backups.search import Search
from lesion.methods.backups.setup import Setup
from lesion.methods.common.dataset import prepare
from lesion.methods.common.evaluator import Evaluator
from lesion.papers.protocol import GPT2, Run
from lesion.stats import ranking
from lesion.stats.seeds import stream
from lesion.units import Kind, Target, parse_units

PRIMARY = "L9H9 L9H6 L10H0"
DOCUMENTED = "L9H0 L9H7 L10H1 L10H2 L10H6 L10H10 L11H2 L11H9"
SEEDS = (1, 15, 22, 8)
_TOP, _RANDOM_SETS = 8, 8
_V1 = Reading("earlier", 192)
# Reading every position costs over twice as much, so the small run takes this many prompts of one seed.
_V1_PROMPTS = 32


def measure(run: Run, model: Model) -> None:
    for seed in SEEDS:
        result = find_backups(
            model,
            task="ioi-coax",
            primary=PRIMARY,
            known=DOCUMENTED,
            ablation="zero",
            exact=True,
            holdout=0,
            seed=seed,
            progress=run.progress.shown,
        )
        run.log.add(f"clean {seed}", seed, result.summary["metric_clean"])
        run.log.add(f"without primary {seed}", seed, result.summary["metric_without_primary"])
        for row in result.tables["comparison"].to_dict("records"):
            for name in ("auc", "average_precision", "hits_at_20"):
                run.log.add(f"{name} {row['method']}", seed, row[name])
        examples, scores = _examples(model, seed), result.tables["baselines"].set_index("unit")
        with running(model) as runner:
            case = Setup.of(
                runner, examples, examples, parse_units(PRIMARY), Kind.HEADS, Zero(), seed, run.progress
            )
            _causal(run, case, scores)
            _version_1(run, case, scores.loc[list(map(str, case.candidates))])


def measure_waking(run: Run, name: str, model: Model) -> None:
    """On a model with no documented circuit, the primaries are proposed."""
    seed = SEEDS[0]
    result = find_backups(
        model,
        task="ioi-coax",
        ablation="zero",
        exact=run.full,
        holdout=0,
        seed=seed,
        progress=run.progress.shown,
    )
    run.log.warnings.extend(f"{name}: {warning}" for warning in result.warnings)
    examples, primary = _examples(model, seed), parse_units(result.summary["primary"])
    with running(model) as runner:
        case = Setup.of(runner, examples, examples, primary, Kind.HEADS, Zero(), seed, run.progress)
        _wake_up(run, f"{name} wake-up", case, _top(result.tables["scores"].set_index("unit")["growth"]))


def _examples(model: Model, seed: int) -> list[Example]:
    return prepare(model, None, "ioi-coax", ablation="zero", holdout=0, bos=False, seed=seed).examples


def _top(scores: "pd.Series[float]") -> list[Target]:
    return parse_units(scores.nlargest(min(_TOP, len(scores) // 2)).index)


def _wake_up(run: Run, key: str, case: Setup, units: list[Target]) -> None:
    table = mechanism.wake_up(case, units, case.controls(units)).tables["wake_up"]
    last = table[table["n_removed"] == len(case.primary)].set_index("units")[
        ["ratio", "ratio_low", "ratio_high"]
    ]
    run.log.add(key, case.seed, *last.loc["backups"].to_numpy(float))
    run.log.add(f"{key}, matched by layer", case.seed, *last.loc["random"].to_numpy(float))


def _causal(run: Run, case: Setup, scores: pd.DataFrame) -> None:
    """As in the paper, these use the prompts that were searched, and random heads come from any layer."""
    documented, seed, log = parse_units(DOCUMENTED), case.seed, run.log
    _wake_up(run, "wake-up documented", case, documented)
    _wake_up(run, f"{GPT2} wake-up", case, _top(scores["growth"]))
    handed = mechanism.hand_off(case, documented, case.controls(documented)).summary["hand_off"]
    log.add("hand-off primary", seed, handed["primary"])
    log.add("hand-off intact documented", seed, handed["backups_intact"])
    log.add("hand-off after documented", seed, handed["backups_without_primary"])

    rng = stream(run.seed, "any layer", seed)
    groups = {name: [_top(scores[name])] for name in ("growth", "gain", "single", "co_activation")} | {
        "documented": [documented],
        "random": [
            [case.candidates[i] for i in rng.choice(len(case.candidates), _TOP, replace=False)]
            for _ in range(_RANDOM_SETS)
        ],
        "matched by layer": case.controls(documented, _RANDOM_SETS).sets,
    }
    sets, base = [units for own in groups.values() for units in own], case.without(case.primary)
    names = np.repeat(list(groups), [len(own) for own in groups.values()])
    removed = case.measure([INTACT, base, *(base | case.without(units) for units in sets)], "Knocking out")
    frozen = case.measure([base | ablate(units, CLEAN) for units in sets], "Freezing").metric.mean(1)
    metric, accuracy = removed.metric.mean(1), removed.correct.mean(1)
    log.add("drop primary", seed, metric[0] - metric[1])
    log.add("accuracy primary", seed, accuracy[1])
    for name in groups:
        own = names == name
        log.add(f"freeze {name}", seed, metric[1] - frozen[own].mean())
        log.add(f"drop {name}", seed, metric[0] - metric[2:][own].mean())
        log.add(f"accuracy {name}", seed, accuracy[2:][own].mean())
        if name in ("growth", "gain"):
            log.add(
                f"gap {name}", seed, accuracy[2:][own].mean() - accuracy[2:][names == "documented"].mean()
            )


def _version_1(run: Run, case: Setup, scores: pd.DataFrame) -> None:
    """`scores` are in the order of the candidates."""
    known = np.isin(list(map(str, case.candidates)), DOCUMENTED.split())
    # With the skip path cut too, a head keeps its whole slope for each earlier block and gets none otherwise.
    dropped = ranking.placements((scores["atp"] * scores["depth"]).to_numpy(), known)
    run.log.add("v1 auc grad_drop", case.seed, dropped.mean())
    if not run.full and case.seed != SEEDS[0]:
        return
    examples = [replace(e, reading=_V1) for e in case.searched.examples[: None if run.full else _V1_PROMPTS]]
    searched = Evaluator(case.runner, examples, Zero(), case.seed)
    single, conditional = Search(replace(case, searched=searched), 1).run(exact=True).energies.mean(-1)
    growth = ranking.placements(conditional - single, known)
    run.log.add("v1 auc single", case.seed, ranking.placements(single, known).mean())
    run.log.add("v1 auc growth", case.seed, growth.mean())
    run.log.add("v1 hits growth", case.seed, ranking.hits(conditional - single, known, 20))
    run.log.add(
        "v1 p",
        case.seed,
        ranking.paired_p(growth - dropped, case.seed) if growth.mean() > dropped.mean() else 1,
    )
