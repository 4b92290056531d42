"""The entry point: prepare, lay out, measure, and gather the result."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from lesion.data import alignment, sources
from lesion.data.examples import Example, Metric, Scorer
from lesion.data.sources import PromptSet, PromptsLike
from lesion.dictionaries.files import DictionaryLike, Opened
from lesion.engine import attribution as direct
from lesion.engine import screen
from lesion.engine import sweep as engine
from lesion.engine.edits import INTACT, nudge, value_points
from lesion.engine.loading import refreshed
from lesion.engine.model import Model
from lesion.engine.runner import Runner, running
from lesion.engine.work import Trial
from lesion.errors import LesionError
from lesion.methods import accuracy, options
from lesion.methods.features import attach
from lesion.methods.study import Study, check_finite, prepare
from lesion.methods.sweep import finding, places
from lesion.methods.sweep.effects import Effects
from lesion.methods.sweep.grid import Grid, beyond_gradients, edits_for, lay_out
from lesion.methods.sweep.request import PlacesLike, Request, read_request
from lesion.progress import Progress
from lesion.results.provenance import provenance
from lesion.results.result import Result
from lesion.stats.bootstrap import Bootstrap, Floats
from lesion.stats.moments import Moments
from lesion.targets import SCALARS, Kind, Target, parse_target, spell_place

# Measuring this many units costs about as much as a sweep of heads, so they need no screen.
_FEW_UNITS = 256


def sweep(
    model: Model,
    prompts: PromptsLike | PromptSet | None = None,
    *,
    task: str | None = None,
    units: Literal["heads", "mlps", "neurons", "features", "residual", "routes"] = "heads",
    ablation: Literal["zero", "mean", "resample"] | None = None,
    denoise: bool = False,
    at: PlacesLike | None = None,
    keys: PlacesLike | None = None,
    site: str | None = None,
    dictionary: DictionaryLike | Opened | None = None,
    layers: int | str | Iterable[int] | None = None,
    to: str | Iterable[str] | None = None,
    freeze_mlps: bool = False,
    attribution: bool = False,
    exact: bool = False,
    metric: str | Scorer | None = None,
    chat: bool = False,
    bos: bool = False,
    keep_text: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """Edit one unit at a time. A unit's effect is the metric after its edit minus before.

    Other units can make up for the one edited, so a small effect does not show that a unit is idle.

    Args:
        model: From `lesion.load` or `lesion.wrap`.
        prompts: A file, a DataFrame, or an iterable of strings or records. The columns are `prompt`
            and, optionally, `answer`, `wrong_answer`, `counterfactual` and `span:NAME`.
        task: A built-in task, in place of `prompts`, such as `ioi`.
        units: What to edit.
        ablation: What replaces a unit: zeros, its mean, or its value on the counterfactual. The default is
            `resample` if the prompts have counterfactuals, else `zero`.
        denoise: Patch the other way: run the counterfactual, and restore each unit from the prompt.
        at: Positions or spans, each tried by itself; `all` for every token at once; `each` for every
            position in turn. The default is `each` for the residual and for routes' queries, else `all`.
        keys: Likewise, the keys of routes. The default is `each`.
        site: For the residual: `resid_pre` (the default), `resid_mid`, `resid_post`, `attn_out` or `mlp_out`.
            For features: the dictionary's site, such as `6.resid_pre`, if its file does not say.
        dictionary: For features: an SAE or a transcoder, as `lesion.adapt_dictionary` takes it. Its error is
            kept, and features that never fire on the prompts are left out.
        layers: Only these, such as `[3, 4]` or `"0-5"`.
        to: Patch only the path to `logits`, or to receivers such as `["L9H9.q", "L9H6.q"]`.
        freeze_mlps: Keep that path out of the MLPs too.
        attribution: Edit nothing, and split the metric into what each head and MLP wrote to the logits.
        exact: Measure every neuron, feature or route, instead of screening and verifying the leaders.
        metric: `logit_difference`, `log_probability`, `kl`, or a function from [B, vocabulary] next-token
            logits and their [B] rows of the input to [B] values, all torch tensors. By default the
            answers decide.
        chat: Write the prompts in the tokenizer's chat template.
        bos: Start each prompt with a BOS token, if the tokenizer does not.
        keep_text: False keeps the prompts' text, tokens and labels out of the result.
        seed: Fixes the built-in prompts and every random draw.
        progress: Report progress on stderr.

    Raises:
        LesionError: For bad input, with its cause.
    """
    model = refreshed(model)
    options.check_shared(seed=seed, metric=metric)
    request = read_request(
        units=units,
        ablation=ablation,
        denoise=denoise,
        at=at,
        keys=keys,
        site=site,
        layers=layers,
        to=to,
        freeze_mlps=freeze_mlps,
        attribution=attribution,
        exact=exact,
        dictionary=dictionary,
    )
    seed, shown = int(seed), Progress(shown=progress)
    sources.check_choice(prompts, task)
    source = None if prompts is None else sources.read_prompts(prompts)
    prepared = partial(prepare, model, source, task, holdout=0, bos=bos, seed=seed, chat=chat, metric=metric)
    study = prepared(ablation=request.ablation) if request.ablation else _by_default(prepared, source)
    paired = study.ablation == "resample" and study.reference == "counterfactuals"
    if denoise and not paired:
        raise LesionError("--denoise needs a column named 'counterfactual'.")
    pairs = (
        [study.search, [alignment.swapped(example) for example in study.search]] if paired else [study.search]
    )
    examples = pairs[request.denoise]
    if attribution:
        _check_attribution(model, study)
    attached = attach(model, dictionary, site, study.search)

    with running(attached.model) as runner:
        grid = None if attribution else lay_out(runner, request, replace(study, search=examples))
        # Nudging the last bit of the embeddings shows how far rounding alone moves the metric.
        intact = [
            engine.measure(runner, own, [Trial(INTACT), Trial(nudge(model.dtype))][: 1 + (own is examples)])
            for own in pairs
        ]
        before, nudged = intact[request.denoise].metric
        check_finite(before)
        noise = float(np.abs(nudged - before).mean())
        if grid is None:
            effects, logits = _attribute(runner, examples, shown)
            names = direct.part_names(model)
        else:
            effects, logits = _measure(runner, request, study, examples, grid, noise, seed, shown), None
            names = [str(unit) for unit in grid.units]

    bootstrap = Bootstrap([example.original for example in examples], seed)
    scores = effects.scores(names, bootstrap, noise).assign(**_axes(grid.units if grid else _parts(names)))
    scores["label"] = places.labels(grid, examples) if grid else names
    prompt_table = study.table(keep_text=keep_text).assign(metric_clean=intact[0].metric[0])
    if paired:
        prompt_table["n_counterfactual_tokens"] = [len(example.context) for example in pairs[1]]
        prompt_table["metric_counterfactual"] = intact[1].metric[0]
        gap, low, high = bootstrap.summarise(intact[not request.denoise].metric[0] - before)
        if abs(gap) > noise and not low <= 0 <= high:
            scores["share"] = scores["effect"] / gap
    if logits is not None:
        scores["contribution"], prompt_table["logit"] = -scores["effect"], logits
    scores, agreement = scores.sort_values("rank", ignore_index=True), effects.agreement(names)
    tables = {
        "scores": scores,
        **({} if agreement is None else {"screen": agreement}),
        "prompts": prompt_table,
    }
    summary: dict[str, Any] = {
        "top": scores["unit"].head(10).tolist(),
        "metric": study.metric.value,
        "metric_before": float(before.mean()),
        "metric_clean": float(intact[0].metric[0].mean()),
        "metric_counterfactual": float(intact[1].metric[0].mean()) if paired else None,
        "answer_metric": examples[0].answer_metric.value,
        "accuracy_clean": float(intact[0].correct[0].mean()),
        "top_choice_clean": accuracy.top_share(examples[0].answer_metric, intact[0].top_choice[0]),
        "logit": None if logits is None else float(logits.mean()),
        "noise_floor": noise,
        "n_prompts": len(examples),
        "n_distinct_prompts": len({example.original for example in examples}),
        "n_units": len(scores),
        "n_exact": len(effects.exact),
        "n_clear": int(scores["clear"].sum()),
        "axes": {
            "at": list(map(spell_place, grid.places if grid else [None])),
            "keys": list(map(spell_place, grid.keys if grid else [None])),
        },
        "spans": places.spans_at(grid, examples) if grid else {},
        "swapped": places.swapped(grid, examples) if grid and paired else [],
        "screen": effects.summarise_screen(),
    }
    about_model = model.describe()
    return Result(
        kind="sweep",
        summary={"finding": finding.describe(summary, scores, request, study)} | summary | attached.summary,
        settings=study.settings(task, metric)
        | request.settings()
        | attached.settings
        | {"keep_text": bool(keep_text), "seed": seed},
        provenance=provenance(about_model, {"prompts": study.source.digest} | attached.inputs, seed)
        | attached.provenance,
        warnings=[
            *study.cautions(summary["accuracy_clean"]),
            *attached.warnings,
            *finding.cautions(summary, scores, about_model["dtype"]),
        ],
        tables=tables,
        arrays={
            "effects": np.stack([effects.exact[u] for u in effects.order().tolist() if u in effects.exact])
        },
    )


def _by_default(prepared: Callable[..., Study], source: PromptSet | None) -> Study:
    """A counterfactual that cannot be used is refused, so that one odd row never changes what is measured."""
    if source is None or source.prompts[0].counterfactual is None:
        study = prepared(ablation="zero")  # A task's prompts are not known until then.
        if study.search[0].donor is None:
            study.source.check_read(["counterfactual"])
            return study
    try:
        return prepared(ablation="resample")
    except LesionError as error:
        prepared(ablation="zero")  # It raises any fault that is not the counterfactuals'.
        raise LesionError(
            f"{error} Units are patched from the counterfactuals unless you pass --ablation mean or "
            "--ablation zero."
        ) from None


def _measure(
    runner: Runner,
    request: Request,
    study: Study,
    examples: Sequence[Example],
    grid: Grid,
    noise: float,
    seed: int,
    progress: Progress,
) -> Effects:
    replacement = study.replacement(runner, value_points(grid.points))

    def measure(units: list[int]) -> Floats:
        trials = [Trial(edits_for(grid.units[u], replacement, request, runner.model.n_layers)) for u in units]
        stage = progress.at(f"Measuring {len(units):,} unit{'s' * (len(units) > 1)} exactly")
        # The baseline comes from the same blocks, so that an edit that changes nothing gives exactly zero.
        values = engine.measure(runner, examples, [*trials, Trial(INTACT)], stage).metric
        return np.subtract(values[:-1], values[-1:])

    effects = Effects(len(grid.units))
    unscreened = beyond_gradients(grid, examples, study.ablation)
    few = effects.size - len(unscreened) <= _FEW_UNITS
    if request.exact or request.kind not in (*SCALARS, Kind.ROUTE) or few:
        effects.measure(list(range(effects.size)), measure)
        return effects
    estimates, stage = Moments(effects.size), progress.at(f"Screening {effects.size:,} units with gradients")
    for block in screen.estimate_effects(
        runner, examples, grid.points, grid.places, grid.keys, replacement, seed=seed, progress=stage
    ):
        estimates.add(block.reshape(-1, block.shape[-1])[grid.cells].astype(np.float64))
    effects.verify(estimates, unscreened, measure, noise, seed)
    return effects


def _check_attribution(model: Model, study: Study) -> None:
    if study.metric is Metric.CUSTOM:
        raise LesionError("Attribution splits the answers' score, so it cannot take a metric of your own.")
    if obstacle := direct.obstacle(model):
        raise LesionError(
            f"The logits of {model.name} (architecture {model.hf_model.config.model_type}) cannot be split "
            f"into parts, because {obstacle}."
        )


def _attribute(runner: Runner, examples: Sequence[Example], progress: Progress) -> tuple[Effects, Floats]:
    """Taking a part's contribution away is its effect, so the sign means what it does in any other sweep."""
    parts, logits = direct.attribute(runner, examples, progress.at("Splitting the logits"))
    check_finite(parts)
    rounding = direct.rounding(runner.model)
    if (gap := np.abs(parts.sum(0) - logits).mean()) > rounding * max(np.abs(parts).sum(0).mean(), 1):
        raise LesionError(
            f"The parts miss the logits by {gap:.2g} on average, so something else writes to the residual "
            "stream. Remove any hook of your own from the model, or sweep without --attribution."
        )
    return Effects(len(parts), dict(enumerate(-parts))), logits


def _parts(names: list[str]) -> list[Target | None]:
    return [parse_target(name) if name.startswith("L") else None for name in names]


def _axes(units: Sequence[Target | None]) -> dict[str, Any]:
    """Where each unit is, for pivoting. −1 stands for no layer, or no head or neuron."""
    return {
        "layer": [-1 if unit is None else unit.layer for unit in units],
        "number": [-1 if unit is None or unit.index is None else unit.index for unit in units],
        "position": [spell_place(None if unit is None else unit.at) for unit in units],
        "key_position": [spell_place(u.keys) if u and u.kind is Kind.ROUTE else "" for u in units],
    }
