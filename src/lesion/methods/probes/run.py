"""The entry point: read the inputs, run the stages, and gather the result."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from itertools import compress
from typing import Literal

import numpy as np

from lesion.data.prompts.sources import PromptSet, PromptsLike
from lesion.data.tokens.examples import Scorer
from lesion.engine.forward.edits import INTACT, Intervention
from lesion.engine.forward.runner import running
from lesion.engine.loading.loading import refreshed
from lesion.engine.measure import sweep
from lesion.engine.measure.generation import Decoding, generate
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.common import old as options
from lesion.methods.common import rounding
from lesion.methods.common.dataset import prepare
from lesion.methods.probes import donors, finding, repeats, route_search, ties, variables
from lesion.methods.probes.changes import Planner
from lesion.methods.probes.places import locate
from lesion.methods.probes.request import read_request
from lesion.methods.probes.routes import cuts, patches
from lesion.methods.probes.split import split
from lesion.methods.probes.study import ProbeStudy
from lesion.progress import Progress
from lesion.results.provenance import provenance
from lesion.results.result import Result
from lesion.units import Kind, Target


def probe(
    model: Model,
    prompts: PromptsLike | PromptSet | None = None,
    *,
    target: str,
    task: str | None = None,
    kind: Literal["auto", "numeric", "log", "categorical"] = "auto",
    at: int | str | Iterable[int | str] | None = None,
    layers: int | str | Iterable[int] | None = None,
    group_by: str | None = None,
    holdout: float = 0.3,
    margin: float = 0.1,
    all_sites: bool = False,
    untrained: bool = True,
    routes: bool = False,
    factors: str | Iterable[str] | None = None,
    threshold: float = 0.02,
    metric: str | Scorer | None = None,
    chat: bool = False,
    bos: bool = False,
    keep_text: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """Test whether a labelled quantity is linearly represented, and whether the answer depends on it.

    Probes read the residual stream after each block. Where one works, the quantity is erased and swapped
    on held-out prompts. That tests its linear trace alone: the model may hold it in other forms too.
    It is `used` only if the effect also shows with the answer, and any column that it goes along with, held
    fixed. Repeated rows count once.

    Args:
        model: From `lesion.load` or `lesion.wrap`.
        prompts: A file, a DataFrame or records. Give this or `task`.
        target: The column to probe for.
        task: The name of built-in prompts.
        kind: How to read the column. `log` is sign(y) · log(1 + |y|).
        at: Positions and spans, or `each`. By default every span and the last token.
        layers: Those to probe. By default all.
        group_by: A column whose rows stay in one fold. By default, near-duplicates do.
        holdout: The share of prompts kept for the causal tests. 0 skips them.
        margin: An effect under this share of the whole site's counts as none.
        all_sites: Test every represented site, not only the last token's and the most decodable.
        untrained: Probe an untrained copy as a control. It needs as much memory as the model.
        routes: Also cut, patch and search the attention routes between the positions.
        factors: Columns in which the routes' donors differ, one at a time. By default the target.
        threshold: The accuracy that a cut must cost for the search to keep its route.
        metric: A metric's name, or a function of (logits, rows). By default the answers decide.
        chat: Write the prompts in the tokenizer's chat template.
        bos: Start each prompt with a BOS token, if the tokenizer does not.
        keep_text: False keeps all text, tokens and labels out of the result.
        seed: Fixes the built-in prompts, the split and every random draw.
        progress: Report progress on stderr.

    Raises:
        LesionError: For bad input, with its cause.
    """
    model = refreshed(model)
    options.check_shared(seed=seed, metric=metric)
    request = read_request(
        target=target,
        kind=kind,
        at=at,
        layers=layers,
        group_by=group_by,
        holdout=holdout,
        margin=margin,
        all_sites=all_sites,
        routes=routes,
        factors=factors,
        threshold=threshold,
    )
    seed, chosen = int(seed), request.layers or list(range(model.n_layers))
    for layer in chosen:
        model.check_target(Target(layer, Kind.RESID_POST))
    given = prepare(
        model,
        prompts,
        task,
        ablation="zero",
        holdout=0,
        bos=bos,
        seed=seed,
        chat=chat,
        metric=metric,
        every_row=True,
        labels=[request.target, request.group_by or "", *request.factors],
    )
    once, warnings = repeats.distinct(given.source.prompts, request.target), list[str]()
    rows = once.prompts
    variable = variables.read_target(rows, request.target, kind, warnings)
    fitted, held = sides = split(rows, variable, request.group_by, holdout, seed)
    plain = given.examples
    positions, examples = locate(replace(given, search=[plain[row] for row in once.rows]), request.places)
    sources = [position for position in positions if not position.is_last]
    differing = {name: variables.levels_of(rows, name) for name in request.factors}
    if held:
        swaps = donors.any_other(variable, held)
        donors.check_factors(differing, held)
    if routes and not sources:
        raise LesionError(
            "--routes needs positions before the last token. Name spans in span:NAME columns, or pass --at."
        )

    study = ProbeStudy(examples, variable, chosen, positions, sides, Progress(shown=progress))
    blank, stage = study.untrained_values(model) if untrained else None, study.progress.at
    with running(model) as runner:
        values, decoded = study.decode(runner, blank)
        del blank
        intact = sweep.measure(runner, examples, [Intervention(INTACT)])
        warnings += rounding.on_prompts(runner, examples)
        said = None if rows[0].answers else np.ravel(generate(runner, examples, INTACT, Decoding(1)))
        linked = ties.find(rows, said, variable, fitted, request.group_by)
        if held and decoded.table["represented"].any():
            planner = Planner(variable, linked, fitted, held, swaps, once.rows)
            study.test(runner, values, decoded, planner, float(margin), bool(all_sites))
        if routes and held:
            right = intact.correct[0] > 0
            study.part |= cuts(runner, examples, held, sources, stage("Cutting routes"))
            study.part |= patches(
                runner, examples, held, sources, differing, right, said, stage("Patching routes")
            )
            study.part |= route_search.search(
                runner, examples, (fitted, held), sources, float(threshold), stage("Searching for routes")
            )
    study.conclude(decoded, float(margin))

    fits = np.isin(once.stands_for, fitted.rows)
    given = replace(given, search=list(compress(plain, fits)), held_out=list(compress(plain, ~fits)))
    table = given.table(keep_text=bool(keep_text)).assign(counted_as=once.rows[once.stands_for])
    accuracy = float(intact.correct.mean())
    summary = {"reference": None, "routes": None} | study.part.summary
    summary |= {
        "target": request.target,
        "n_classes": None if variable.corners is None else len(variable.corners),
        "margin": float(margin),
        "held_fixed": linked.free,
        "tied": linked.tied,
        "n_apart": linked.separation.count if linked.separation else None,
        "metric": given.metric.value,
        "metric_clean": float(intact.metric.mean()),
        "accuracy": accuracy,
        "n_prompts": len(rows),
        "n_repeats": len(plain) - len(rows),
        "n_held_out": len(held.rows) if held else 0,
    }
    settings = {k: v for k, v in given.settings(task, metric).items() if k not in ("ablation", "reference")}
    settings |= {"target": request.target, "kind": kind, "at": request.at, "layers": request.layers}
    settings |= {"group_by": request.group_by, "holdout": float(holdout), "margin": float(margin)}
    settings |= {"all_sites": bool(all_sites), "untrained": bool(untrained), "routes": bool(routes)}
    settings |= {"factors": request.factors or None, "threshold": float(threshold) if routes else None}
    labelled = json.dumps([given.source.digest, [prompt.labels for prompt in given.source.prompts]])
    return Result(
        kind="probe",
        summary={"finding": finding.describe(summary)} | summary,
        settings=settings | {"keep_text": bool(keep_text), "seed": seed},
        provenance=provenance(
            model.describe(), {"prompts": hashlib.sha256(labelled.encode()).hexdigest()}, seed
        ),
        warnings=list(dict.fromkeys([*given.cautions(accuracy), *warnings, *study.part.warnings])),
        tables=study.part.tables | {"prompts": table},
        arrays=study.arrays,
    )
