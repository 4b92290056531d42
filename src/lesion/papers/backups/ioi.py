"""Indirect objects: the rankings of GPT-2's documented backups, and the causal checks."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from lesion import find_backups
from lesion.engine.forward.edits import CLEAN, INTACT, Zero, ablate
from lesion.engine.forward.runner import Runner, running
from lesion.engine.model.model import Model
from lesion.methods.backups import mechanism
from lesion.methods.backups.setup import Setup
from lesion.methods.common.dataset import Dataset, read_dataset
from lesion.methods.common.options import PromptOptions
from lesion.papers.backups.induction import RANDOM_SETS, from_any_layer
from lesion.papers.backups.reported import EXACT
from lesion.papers.claims import Log
from lesion.papers.options import GPT2
from lesion.papers.run import Reproduction
from lesion.stats import ranking
from lesion.stats.seeds import stream
from lesion.units import Kind, Target, parse_units

PRIMARY = "L9H9 L9H6 L10H0"
DOCUMENTED = "L9H0 L9H7 L10H1 L10H2 L10H6 L10H10 L11H2 L11H9"
SEEDS = (1, 15, 22, 8)
_TOP = 8
_TASK = "ioi-coax"
_V1: dict[str, Any] = {"positions": "earlier", "top_logits": 192}
# Reading every position costs over twice as much, so the small run takes this many prompts of one seed.
_V1_PROMPTS = 32


def measure(run: Reproduction, model: Model) -> None:
    for seed in SEEDS:
        log, dataset = run.log.under(seed=seed), _dataset(model, seed)
        find = partial(find_backups, model, primary=PRIMARY, seed=seed, progress=run.progress.shown, **EXACT)
        result = find(task=_TASK, known=DOCUMENTED)
        log.add(f"clean {seed}", result.summary["metric_clean"])
        log.add(f"without primary {seed}", result.summary["metric_without_primary"])
        for row in result.tables["comparison"].to_dict("records"):
            for name in ("auc", "average_precision", "hits_at_20"):
                log.add(f"{name} {row['method']}", row[name])
        scores = result.tables["baselines"].set_index("unit")
        with running(model) as runner:
            setup = _setup(run, runner, dataset, PRIMARY)
            _mechanism(log, setup, scores)
            _knock_out(log, setup, scores, stream(run.seed, "any layer", seed))
        prompts = [prompt.text for prompt in dataset.source.prompts[: None if run.full else _V1_PROMPTS]]
        energies = find(prompts=prompts, **_V1).tables["scores"] if run.full or seed == SEEDS[0] else None
        _version_1(log, scores.loc[list(map(str, setup.candidates))], energies)


def measure_waking(run: Reproduction, name: str, model: Model) -> None:
    """On a model with no documented circuit, the primaries are proposed."""
    seed = SEEDS[0]
    keywords: dict[str, Any] = run.keywords | EXACT | {"exact": run.full, "seed": seed}
    result = find_backups(model, task=_TASK, **keywords)
    run.log.warnings.extend(f"{name}: {warning}" for warning in result.warnings)
    leaders = _top(result.tables["scores"].set_index("unit")["growth"])
    with running(model) as runner:
        setup = _setup(run, runner, _dataset(model, seed), result.summary["primary"])
        _wake_up(run.log.under(seed=seed), f"{name} wake-up", setup, leaders)


def _dataset(model: Model, seed: int) -> Dataset:
    return read_dataset(model, PromptOptions(task=_TASK, seed=seed))


def _setup(run: Reproduction, runner: Runner, dataset: Dataset, primary: str | list[str]) -> Setup:
    """As in the paper, the checks use the prompts that were searched."""
    examples, units = dataset.examples, parse_units(primary)
    return Setup(runner, examples, examples, units, Kind.HEADS, Zero(), dataset.seed, run.progress)


def _top(scores: "pd.Series[float]") -> list[Target]:
    return parse_units(scores.nlargest(min(_TOP, len(scores) // 2)).index)


def _wake_up(log: Log, key: str, setup: Setup, units: list[Target]) -> None:
    table = mechanism.wake_up(setup, units, setup.controls(units)).tables["wake_up"]
    last = {row["units"]: row for row in table.to_dict("records") if row["n_removed"] == len(setup.primary)}
    log.add_column(key, last["backups"], "ratio")
    log.add_column(f"{key}, matched by layer", last["random"], "ratio")


def _mechanism(log: Log, setup: Setup, scores: pd.DataFrame) -> None:
    documented = parse_units(DOCUMENTED)
    _wake_up(log, "wake-up documented", setup, documented)
    _wake_up(log, f"{GPT2} wake-up", setup, _top(scores["growth"]))
    handed = mechanism.hand_off(setup, documented, setup.controls(documented)).summary["hand_off"]
    log.add("hand-off primary", handed["primary"])
    log.add("hand-off intact documented", handed["backups_intact"])
    log.add("hand-off after documented", handed["backups_without_primary"])


def _knock_out(log: Log, setup: Setup, scores: pd.DataFrame, rng: np.random.Generator) -> None:
    """Remove, and then freeze, each ranking's leaders and the controls, on top of the primaries."""
    documented = parse_units(DOCUMENTED)
    groups = {name: [_top(scores[name])] for name in ("growth", "gain", "single", "co_activation")} | {
        "documented": [documented],
        "random": from_any_layer(setup.candidates, _TOP, rng),
        "matched by layer": setup.controls(documented, RANDOM_SETS).sets,
    }
    sets, base = [units for group in groups.values() for units in group], setup.base
    names = np.repeat(list(groups), [len(group) for group in groups.values()])
    removed = setup.measure([INTACT, base, *(base | setup.without(units) for units in sets)], "Knocking out")
    frozen = setup.measure([base | ablate(units, CLEAN) for units in sets], "Freezing").metric.mean(1)
    metric, accuracy = removed.metric.mean(1), removed.correct.mean(1)
    log.add("drop primary", metric[0] - metric[1])
    log.add("accuracy primary", accuracy[1])
    accuracies = {name: accuracy[2:][names == name].mean() for name in groups}
    for name in groups:
        log.add(f"freeze {name}", metric[1] - frozen[names == name].mean())
        log.add(f"drop {name}", metric[0] - metric[2:][names == name].mean())
        log.add(f"accuracy {name}", accuracies[name])
        if name in ("growth", "gain"):
            log.add(f"gap {name}", accuracies[name] - accuracies["documented"])


def _version_1(log: Log, scores: pd.DataFrame, energies: pd.DataFrame | None) -> None:
    """`energies` is the table of a search that reads them as the first version did, if there was one."""
    known = scores.index.isin(DOCUMENTED.split())
    # With the skip path cut too, a head keeps its whole slope for each earlier block and gets none otherwise.
    dropped = ranking.placements((scores["atp"] * scores["depth"]).to_numpy(), known)
    log.add("v1 auc grad_drop", dropped.mean())
    if energies is None:
        return
    single, growth = energies.set_index("unit").loc[scores.index, ["single", "growth"]].to_numpy().T
    placed = ranking.placements(growth, known)
    log.add("v1 auc single", ranking.placements(single, known).mean())
    log.add("v1 auc growth", placed.mean())
    log.add("v1 hits growth", ranking.hits(growth, known, 20))
    log.add("v1 p", ranking.paired_p(placed - dropped, log.seed) if placed.mean() > dropped.mean() else 1)
