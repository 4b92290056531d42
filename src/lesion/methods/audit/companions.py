"""The other methods' tests, for claims about a quantity, a needle or a dictionary."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lesion.data.files import columns, spans
from lesion.data.needles.trials import NEEDLE
from lesion.data.prompts.sources import PromptSet
from lesion.data.tokens.examples import Example
from lesion.dictionaries.codes import Decoder, encode
from lesion.dictionaries.placing import Placed
from lesion.dictionaries.site_values import read_site
from lesion.dictionaries.splicing import spliced_metric
from lesion.errors import LesionError, quote
from lesion.methods.audit.behaviour import Knockouts
from lesion.methods.audit.bench import Bench
from lesion.methods.audit.request import Band
from lesion.methods.audit.verdicts import FAIL, INCONCLUSIVE, PASS, Check, against_control, judge, skipped
from lesion.methods.common.dataset import check_finite
from lesion.methods.common.part import PartialResult
from lesion.methods.probes import verdicts
from lesion.methods.retrieval.contributions import summarise
from lesion.methods.retrieval.scoring import of_trial
from lesion.results.result import Result
from lesion.stats.estimate import Estimate
from lesion.stats.seeds import stream
from lesion.units import Kind, join


def probed(result: Result, band: Band) -> Check:
    """From `lesion.probe` on the circuit's layers. The effect is that of the site that decided."""
    summary = result.summary
    verdict = {verdicts.USED: PASS, verdicts.INCONCLUSIVE: INCONCLUSIVE}.get(summary["verdict"], FAIL)
    effect = control = Estimate()
    if evidence := summary["evidence"]:
        effect = Estimate(evidence["share"], evidence["share_low"], evidence["share_high"])
        control = Estimate(evidence["random"])
    advice = "Run `lesion probe` on every layer, for the maps and the controls."
    if summary["reason"] == verdicts.TIED:
        advice = "Add prompts in which the target and what it goes along with disagree."
    reading = f"In the circuit's layers, {summary['finding'].split('. ')[0].rstrip('.')}."
    kept = {name: summary[name] for name in ("finding", "verdict", "best", "used_at")}
    part = PartialResult({"probe": kept}, warnings=result.warnings)
    return Check(verdict, reading, advice, effect, control, band, part).advised(
        f"Do not claim that the circuit works through it. {advice}"
    )


def with_needles(source: PromptSet, column: str | None) -> PromptSet | None:
    """The prompts with the column's text as their only span. None if there is no such column."""
    name = NEEDLE if column is None else columns.normalise(column).removeprefix("span:")
    if not any(name in prompt.spans or name in prompt.labels for prompt in source.prompts):
        if column is None:
            return None
        raise LesionError(f"The prompts have no column {quote(column)}. It should hold each prompt's needle.")
    if not source.prompts[0].answers:
        raise LesionError(
            "The retrieval test needs a column named 'answer'. Add one, or pass --skip retrieval."
        )
    prompts = []
    for prompt in source.prompts:
        where = f"The {quote(name)} at {prompt.place}"
        if name not in prompt.spans and name not in prompt.labels:
            raise LesionError(f"{where} is missing. Fill it in or remove the row.")
        span = prompt.spans.get(name) or spans.locate(prompt.text, prompt.labels[name], where)
        prompts.append(replace(prompt, spans={NEEDLE: span}))
    return replace(source, prompts=prompts)


def retrieval(knockouts: Knockouts, needled: Sequence[Example], band: Band) -> Check:
    """The circuit's share of what the heads with a positive retrieval score write from the needle."""
    bench, sample = knockouts.bench, knockouts.bench.tested
    model = bench.runner.model
    if not any(unit.kind is Kind.HEADS for unit in knockouts.circuit):
        return skipped("The circuit has no heads.")
    chosen = [needled[example.row] for example in sample.examples]
    steps = [list(enumerate(example.answers[0], len(example.context) - 1)) for example in chosen]
    said = [replace(e, answers=(), wrong_answers=(), after=e.answers[0][:-1]) for e in chosen]
    summaries, _ = summarise(
        bench.runner, said, steps, of_trial, False, bench.progress.at("Scoring retrieval")
    )
    scores = np.stack([own[0] for own in summaries], axis=1)
    check_finite(scores)
    heads, means, bootstrap = model.units(Kind.HEADS), scores.mean(1), sample.bootstrap
    total, _, _ = everything = bootstrap.summarise(scores[means > 0].sum(0))
    if not everything[1] > 0:
        reading = "No head clearly writes the answer from the needle."
        return Check(FAIL, reading, "Check that the needle holds what the answer depends on.", band=band)
    sets = [{replace(unit, at=None) for unit in own} for own in (knockouts.circuit, *knockouts.controls.sets)]
    inside = np.array([[head in own for head in heads] for own in sets])
    written = (inside & (means > 0)) @ scores
    draws = bootstrap.means(written) / bootstrap.means(scores[means > 0].sum(0))
    effect = Estimate.of(written[0].mean() / total, draws[0], bootstrap)
    control = Estimate.of(written[1:].mean() / total, knockouts.controls.pooled(draws[1:]), bootstrap)
    top = [heads[index] for index in np.argsort(-means) if means[index] > 0 and not inside[0, index]][:5]
    reading = f"The circuit's heads write {effect} of what all heads write to the answer from the needle."
    part = PartialResult({"retrieval": {"outside": [str(head) for head in top]}})
    check = Check(judge(effect, band), reading, "", effect, control, band, part)
    return against_control(check, bootstrap, "Audit a smaller circuit.").advised(
        f"Try adding the outside heads that write most: {join(top)}." if top else "Lower the threshold."
    )


def dictionary(bench: Bench, placed: Placed, band: Band) -> Check:
    """The behaviour left with the reconstruction in the site's place. The control shuffles its errors."""
    sample, own = bench.tested, placed.dictionary
    prompts = [example.context for example in sample.examples]
    encoded = encode(own, *read_site(bench.runner, placed.site, prompts))
    rebuilt = encoded.reconstruct(Decoder.of(own))
    shuffled = stream(bench.seed, "errors").permutation(rebuilt - encoded.outputs)
    metric = spliced_metric(
        bench.runner, placed.site.point, sample.examples, [rebuilt, encoded.outputs + shuffled]
    )
    check_finite(metric)
    effect, control = sample.shares(sample.above_floor(metric))
    reading = (
        f"With the dictionary's reconstruction in place of {placed.site}, {effect} of the behaviour is left."
    )
    return Check(judge(effect, band), reading, "", effect, control, band).advised(
        "Its error carries part of the behaviour, which no feature can explain. Try `lesion adapt` on such "
        "text."
    )
