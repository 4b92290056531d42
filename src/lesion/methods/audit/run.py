"""The entry point: read the claim or propose one, run the checks, and gather the result."""

import hashlib
import json
from collections.abc import Iterable
from functools import partial, reduce
from operator import or_
from typing import Any, Literal

import numpy as np
import pandas as pd

from lesion.data.corpus.corpus import Corpus, TextLike, read_texts
from lesion.data.files import columns
from lesion.data.prompts import sources
from lesion.data.prompts.sources import PromptSet, PromptsLike
from lesion.data.tokens.examples import Scorer
from lesion.dictionaries.files import DictionaryLike, Opened, open_dictionary
from lesion.engine.forward.edits import INTACT
from lesion.engine.forward.runner import running
from lesion.engine.loading.loading import refreshed
from lesion.engine.model.model import Model
from lesion.methods.audit import companions, finding, materials
from lesion.methods.audit.bench import Bench
from lesion.methods.audit.checks import ASKED, NO_SCALE, Hearing, random_sets, run_checks
from lesion.methods.audit.claim import CircuitLike, Claim, read_claim
from lesion.methods.audit.members import members_table
from lesion.methods.audit.proposal import propose
from lesion.methods.audit.request import ThresholdsLike, read_request
from lesion.methods.audit.verdicts import Check, skipped
from lesion.methods.common import accuracy, rounding
from lesion.methods.common.collateral import Collateral, ordinary_windows
from lesion.methods.common.dataset import Dataset, prepare
from lesion.methods.common.features import attach
from lesion.methods.common.old import check_choice
from lesion.methods.common.part import PartialResult
from lesion.methods.probes.options import TARGET_KINDS
from lesion.methods.probes.run import probe
from lesion.methods.probes.variables import read_target
from lesion.progress import Progress
from lesion.results.provenance import provenance
from lesion.results.result import Result
from lesion.units import UNITS, Target


def audit(
    model: Model,
    prompts: PromptsLike | PromptSet | None = None,
    *,
    task: str | None = None,
    circuit: CircuitLike | Claim | None = None,
    units: str | Iterable[str] | None = None,
    max_units: int | None = None,
    ablation: Literal["zero", "mean", "resample"] | None = None,
    thresholds: ThresholdsLike | None = None,
    skip: str | Iterable[str] | None = None,
    holdout: float = 0.5,
    group_by: str | None = None,
    exact: bool = False,
    target: str | None = None,
    kind: Literal["auto", "numeric", "log", "categorical"] = "auto",
    needle: str | None = None,
    dictionary: DictionaryLike | Opened | None = None,
    site: str | None = None,
    text: TextLike | Corpus | None = None,
    text_column: str | None = None,
    metric: str | Scorer | None = None,
    chat: bool = False,
    bos: bool = False,
    keep_text: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """Test the claim that a circuit does a task: is it necessary, sufficient, complete, minimal and so on?

    Effects are shares of the behaviour: 1 is the intact model's metric, and 0 is its value with the final
    residual stream ablated. `summary["checks"]` maps each check to `pass`, `fail`, `inconclusive` or
    `skipped`. The audit is of units, not of the edges between them, and says nothing of how they work.

    Args:
        model: From `lesion.load` or `lesion.wrap`.
        prompts: A file, a DataFrame or records. Give this or `task`.
        task: The name of built-in prompts.
        circuit: Heads, MLPs, neurons or features, such as `"L9H9,L8MLP,L7H3@end"`. Or a mapping from roles to
            them, a file, or an earlier result. By default one is proposed on part of the prompts.
        units: The kinds to propose from, such as `"heads,mlps"`. By default heads.
        max_units: The largest circuit to propose. By default 40.
        ablation: By default `resample` if there are counterfactuals, and else `mean`.
        thresholds: Those to change, as in `{"necessary": 0.8, "sufficient": (0.9, 1.1)}`.
        skip: Checks to leave out.
        holdout: The share of prompts on which to measure what was picked on the others.
        group_by: The column whose groups `robust` compares. By default `template`, if there is one.
        exact: Measure every unit, instead of screening with gradients and verifying the leaders.
        target: A column of labels. Adds the check `probe`.
        kind: How to read the target, as in `lesion.probe`.
        needle: The column that holds each prompt's needle, if it is not named so. Adds `retrieval`.
        dictionary: An SAE or a transcoder, whose features may be members. Adds `dictionary`.
        site: The dictionary's, if its file does not say.
        text: Ordinary text for `specific`. By default the model writes some.
        text_column: The column that holds it, if it is a table with none named `text`.
        metric: A metric's name, or a function of (logits, rows). By default the answers decide.
        chat: Write the prompts in the tokenizer's chat template.
        bos: Start each prompt with a BOS token, if the tokenizer does not.
        keep_text: False keeps the prompts' text, tokens and labels out of the result.
        seed: Fixes the built-in prompts, the split and every random draw.
        progress: Report progress on stderr.

    Raises:
        LesionError: For bad input, with its cause.
    """
    model, claim = refreshed(model), None if circuit is None else read_claim(circuit)
    request = read_request(
        None if claim is None else list(claim.roles),
        units=units,
        max_units=max_units,
        thresholds=thresholds,
        skip=skip,
        ablation=ablation,
        holdout=holdout,
        metric=metric,
        seed=seed,
        dictionary=dictionary,
        site=site,
    )
    sources.check_choice(prompts, task)
    seed, bands, shown = int(seed), request.bands, Progress(shown=progress)
    source = None if prompts is None else sources.read_prompts(prompts)
    corpus = read_texts(text, None, text_column, None).get("text")
    shared: dict[str, Any] = {"bos": bos, "seed": seed, "chat": chat, "metric": metric}
    read = [columns.normalise(name) for name in (target, group_by, needle) if name is not None]
    prepared = partial(prepare, model, source, task, **shared, labels=read)
    plain = prepared(ablation="zero", holdout=0)
    made = materials.gather(
        prepared, plain, ablation, float(holdout), group_by, claim is None, bool(keep_text)
    )
    dataset, ordinary = made.dataset, ordinary_windows(corpus, plain.encoder)
    needles = None if "retrieval" in request.skipped else companions.with_needles(plain.source, needle)
    needled = needles and prepare(
        model,
        needles,
        None,
        ablation="zero",
        holdout=0,
        bos=bos,
        seed=seed,
        chat=chat,
        every_row=True,
        labels=list(needles.prompts[0].labels),
    )
    if target is not None:  # A column that cannot be probed is refused now, and not after the checks.
        check_choice("kind of target", kind, TARGET_KINDS)
        read_target(plain.source.prompts, columns.normalise(target), kind, [])
    attached = attach(
        model, opened := None if dictionary is None else open_dictionary(dictionary, site), dataset.search
    )
    edited = attached.model
    if claim:
        claim.check(edited)
    roles = {edited.placed(unit): role for unit, role in claim.roles.items()} if claim else {}
    for unit in (*roles, *(Target(*point) for own in request.kinds for point in edited.points(own))):
        edited.check_target(unit)
        dataset.check_target(unit)

    with running(edited) as runner:
        given = list(roles) if claim else None
        benched = partial(
            Bench, runner, kinds=request.kinds, given=given, exact=bool(exact), seed=seed, progress=shown
        )
        bench, part = benched(dataset), PartialResult()
        if not claim:
            found_as, steps = propose(bench, request.max_units, bands["sufficient"], bands["complete"][1])
            # How a member was found is no role: it says nothing of which others cover for it.
            roles, part = dict.fromkeys(found_as, ""), PartialResult(tables={"proposal": steps})
        hearing = Hearing(bench, roles, bands["complete"][1])
        collateral = Collateral(runner, ordinary, seed, shown)
        checks = run_checks(hearing, request, collateral, partial(benched, made.second), made.groups)
        if needled:
            checks["retrieval"] = companions.retrieval(
                hearing.knockouts, needled.examples, bands["retrieval"]
            )
        if attached.placed and "dictionary" not in request.skipped:
            checks["dictionary"] = skipped(NO_SCALE, owed=True)
            if bench.tested.has_scale:
                checks["dictionary"] = companions.dictionary(bench, attached.placed, bands["dictionary"])
        part |= _levels(bench, dataset, bool(keep_text)) | random_sets(hearing, checks)
        part |= PartialResult(warnings=rounding.on_prompts(runner, bench.tested.examples))
    if target is not None and "probe" not in request.skipped:
        layers = range(min(unit.layer for unit in roles), max(unit.layer for unit in roles) + 1)
        options: dict[str, Any] = shared | {
            "margin": bands["probe"][0],
            "untrained": False,
            "keep_text": keep_text,
        }
        found = probe(
            model, source, task=task, target=target, kind=kind, layers=layers, progress=progress, **options
        )
        checks["probe"] = companions.probed(found, bands["probe"])
    checks |= {name: skipped(ASKED) for name in request.skipped}

    part = reduce(or_, (check.part for check in checks.values()), part)
    members = part.tables.get("members", members_table(roles))
    if not claim:
        members = members.assign(found_as=list(found_as.values()))
    about_model = edited.describe()
    summary = {
        "finding": f"{finding.describe(checks, roles, claim is None)} {claim.scope if claim else ''}".strip(),
        "verdict": finding.overall(checks),
        "checks": {name: check.verdict for name, check in checks.items()},
        "advice": {name: check.advice for name, check in checks.items() if check.advice},
        "circuit": [str(unit) for unit in roles],
        "proposed": claim is None,
        "missing": [],
        "idle": [],
        "left_intact": finding.left_intact(request.kinds, roles, dataset.ablation, dataset.reference),
        "second_ablation": made.second.ablation,
        "held_out_groups": made.held_out_groups,
        "text_source": None,
    }
    inputs = (
        {"prompts": dataset.source.digest}
        | ({"text": corpus.digest} if corpus else {})
        | attached.part.inputs
    )
    if made.groups or target is not None or needles:
        labels = [prompt.labels for prompt in dataset.source.prompts]
        inputs["prompts"] = hashlib.sha256(json.dumps([inputs["prompts"], labels]).encode()).hexdigest()
    same = {dataset.source.digest, inputs["prompts"]}
    settings = dataset.settings(task, metric) | {
        "circuit": claim and claim.setting,
        "units": None if claim else [name for name, kind in UNITS.items() if kind in request.kinds],
        "max_units": None if claim else request.max_units,
        "thresholds": request.spelled,
        "skip": request.skipped or None,
        "holdout": float(holdout),
        "group_by": group_by,
        "exact": bool(exact),
        "target": target,
        "kind": None if target is None else kind,
        "needle": needle,
        "text": corpus and corpus.path,
        "text_column": text_column,
        "keep_text": bool(keep_text),
        "seed": seed,
    }
    cautions = [
        *dataset.cautions(1.0),  # The accuracy has a check of its own.
        *(claim.cautions(about_model, same) if claim else ()),
        *(corpus.warnings if corpus else ()),
        *attached.part.warnings,
        *part.warnings,
    ]
    return Result(
        kind="audit",
        summary=summary | part.summary | attached.part.summary,
        settings=settings | ({"dictionary": opened.path, "site": opened.site_given} if opened else {}),
        provenance=provenance(about_model, inputs | ({"circuit": claim.digest} if claim else {}), seed)
        | attached.part.provenance,
        warnings=list(dict.fromkeys(cautions)),
        tables={"checks": _table(checks)} | part.tables | {"members": members},
        arrays={"rows": np.array([example.row for example in bench.tested.examples], dtype=np.int64)}
        | _arrays(hearing, checks),
    )


def _table(checks: dict[str, Check]) -> pd.DataFrame:
    return pd.DataFrame([{"check": name} | check.row() for name, check in checks.items()])


def _levels(bench: Bench, dataset: Dataset, keep_text: bool) -> PartialResult:
    metric, correct, top_choice = bench.tested.values([INTACT, bench.floor]).mean(-1)
    answer_metric = dataset.search[0].answer_metric
    summary = {
        "metric": dataset.metric.value,
        "metric_clean": float(metric[0]),
        "metric_floor": float(metric[1]),
        "answer_metric": answer_metric.value,
        "accuracy": float(correct[0]),
        "top_choice": accuracy.top_share(answer_metric, top_choice[:1]),
        "n_prompts": len(dataset.examples),
        "n_held_out": len(dataset.held_out),
        "n_tested": len(bench.tested.examples),
    }
    return PartialResult(summary, {"prompts": dataset.table(keep_text=keep_text)})


def _arrays(hearing: Hearing, checks: dict[str, Check]) -> dict[str, Any]:
    """The metric on each tested prompt, in the states that were run."""
    bench, circuit = hearing.bench, list(hearing.roles)
    states = {"intact": INTACT, "floor": bench.floor}
    states |= {"removed": bench.without(circuit)} if len(checks["necessary"].effect.draws) else {}
    states |= {"alone": bench.alone(circuit)} if len(checks["sufficient"].effect.draws) else {}
    return dict(zip(states, bench.tested.values(list(states.values()))[0], strict=True))
