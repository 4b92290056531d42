"""The entry point: predictions, the logit lens, direct logit attribution and attention, for some prompts."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pandas as pd

from lesion.data.tokens.examples import Example
from lesion.engine.forward.runner import Runner, running
from lesion.engine.measure import attribution, capture, lens
from lesion.engine.model.model import Model
from lesion.methods.common.dataset import Dataset, check_finite, read_dataset
from lesion.methods.common.entry import entry_point
from lesion.methods.common.part import PartialResult
from lesion.methods.look import passages
from lesion.methods.look.options import LookOptions
from lesion.results.result import Result

_DETAILED, _POSITIONS = 3, 48
"""How many prompts get the lens at every position, and at how many of their last positions at most."""
_ATTENDED = 0.1


@entry_point(LookOptions)
def look(model: Model, options: LookOptions) -> Result:
    """See what the model predicts, at which layer, which parts write it, and where the heads attend.

    The tables are `predictions`, `lens`, `attribution` and `attention`. With `text`, the table `passages` has
    those that most excite some `units` or a `direction`. Nothing is edited, so nothing here shows a cause.
    """
    if options.text is not None:
        part, finding = passages.excite(model, options)
        return part.finish(options, model.describe(), finding)
    dataset = read_dataset(model, options, every_row=True)
    with running(model, tokens=sum(example.length for example in dataset.search)) as runner:
        part = _of_lens(runner, dataset, options) | _of_attention(runner, dataset)
        part |= _of_attribution(runner, dataset.search, options)
    summary = {"n_prompts": len(dataset.search), "metric": dataset.metric.value}
    part |= PartialResult(summary, warnings=dataset.warnings, settings={"chat": dataset.encoder.chat})
    inputs = {} if options.prompt else {"prompts": dataset.source.digest}
    return (part | PartialResult(inputs=inputs)).finish(options, model.describe(), _describe(part))


def _of_lens(runner: Runner, dataset: Dataset, options: LookOptions) -> PartialResult:
    examples, model = dataset.search, runner.model
    counts = [min(len(e.context), _POSITIONS) if e.row < _DETAILED else 1 for e in examples]
    seen = lens.read(runner, examples, counts, options.top, options.progress.at("Reading each layer"))
    check_finite(seen.target_probability)

    @cache
    def text(token: int) -> str:
        return dataset.encoder.text_after(dataset.encoder.raw("a"), (token,))

    rows = np.repeat([example.row for example in examples], counts)
    positions = np.concatenate(
        [range(len(e.context) - n, len(e.context)) for e, n in zip(examples, counts, strict=True)]
    )
    layers, ends, top = model.n_layers + 1, np.cumsum(counts) - 1, seen.top.shape[1]
    table = pd.DataFrame(
        {
            "row": rows.repeat(layers),
            "position": positions.repeat(layers),
            "layer": np.tile(range(-1, model.n_layers), len(rows)),
            "token": [*map(text, seen.likeliest.ravel().tolist())],
            "probability": seen.probability.ravel(),
            "target": [*map(text, seen.target.repeat(layers).tolist())],
            "target_rank": seen.target_rank.ravel(),
            "target_probability": seen.target_probability.ravel(),
        }
    )
    predictions = pd.DataFrame(
        {
            "row": rows.repeat(top),
            "position": positions.repeat(top),
            "rank": np.tile(range(1, top + 1), len(rows)),
            "token": [*map(text, seen.top.ravel().tolist())],
            "token_id": seen.top.ravel(),
            "probability": seen.top_probability.ravel(),
        }
    )
    prompts = dataset.table(keep_text=True).assign(prediction=[*map(text, seen.top[ends, 0].tolist())])
    if examples[0].answers:
        prompts["answer_rank"], prompts["answer_probability"] = (
            seen.target_rank[ends, -1],
            seen.target_probability[ends, -1],
        )
    # The first prompts' tokens one by one, since the table `prompts` joins the parts of a character.
    tokens = [[*map(text, e.context[-n:])] for e, n in zip(examples[:_DETAILED], counts, strict=False)]
    return PartialResult({"tokens": tokens}, {"prompts": prompts, "predictions": predictions, "lens": table})


def _of_attention(runner: Runner, dataset: Dataset) -> PartialResult:
    example, layers = dataset.search[0], np.array(runner.model.attention_layers)
    weights = capture.patterns(runner, example, _POSITIONS)
    layer, head, query, key = cells = np.nonzero(weights >= _ATTENDED)
    first = len(example.context) - weights.shape[2]
    units = pd.Series([f"L{a}H{b}" for a, b in zip(layers[layer], head, strict=True)], dtype="str")
    table = pd.DataFrame(
        {"unit": units, "query": first + query, "key": first + key, "weight": weights[cells].astype(float)}
    )
    return PartialResult(
        {"attention_layers": layers.tolist()}, {"attention": table}, arrays={"attention": weights}
    )


def _of_attribution(runner: Runner, examples: Sequence[Example], options: LookOptions) -> PartialResult:
    if obstacle := attribution.obstacle(runner.model):
        return PartialResult(warnings=[f"The logits were not split into parts, because {obstacle}."])
    parts, logits = attribution.attribute(runner, examples, options.progress.at("Splitting the logits"))
    if obstacle := attribution.shortfall(runner.model, parts, logits):
        return PartialResult(warnings=[obstacle])
    table = pd.DataFrame({"unit": attribution.part_names(runner.model), "contribution": parts.mean(1)})
    return PartialResult(
        tables={"attribution": table.sort_values("contribution", key=abs, ascending=False, ignore_index=True)}
    )


def _describe(part: PartialResult) -> str:
    prompts, table = part.tables["prompts"], part.tables["lens"]
    last = table[(table["row"] == 0) & (table["position"] == prompts["n_tokens"][0] - 1)]
    final, led = last.iloc[-1], (last["target_rank"] == 1)[::-1].cummin()
    subject = "The model" if len(prompts) == 1 else "After the first prompt, the model"
    sentences = [f"{subject} predicts {final['token']!r}, with a probability of {final['probability']:.1%}."]
    if led.any():
        layer = last["layer"][led[led].index].min()
        since = f"layer {layer}" if layer >= 0 else "the embeddings"
        sentences.append(f"The logit lens ranks it first from {since} on.")
    if "answer_rank" in prompts:
        rank, share = prompts["answer_rank"], prompts["answer_probability"][0]
        sentences.append(
            f"The answer's first token, {final['target']!r}, has rank {rank[0]:,} and {share:.1%}."
        )
        sentences += [f"It has rank 1 on {(rank == 1).mean():.0%} of all {len(rank):,} prompts."] * (
            len(rank) > 1
        )
    if (parts := part.tables.get("attribution")) is not None:
        helping = parts[(parts["contribution"] > 0) & parts["unit"].str.startswith("L")].head(3)
        named = ", ".join(f"{unit} ({value:+.2f})" for unit, value in helping.to_numpy())
        what = "answer" if "answer_rank" in prompts else "prediction"
        sentences += [f"The largest direct effects on the {what} are those of {named}."] * bool(named)
    return " ".join(sentences)
