"""The entry point: cut the text, collect activations, train, and measure on held-out text."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from lesion.data.tokens.examples import Tokens
from lesion.dictionaries import files, placing, site_values
from lesion.dictionaries.activations import Objective, collect
from lesion.dictionaries.codes import Decoder, Values, encode
from lesion.dictionaries.dictionary import Dictionary
from lesion.dictionaries.invariance import MOST_FEATURES, Invariance
from lesion.dictionaries.training import Recipe, Trainer
from lesion.dictionaries.workspace import resume, workspace
from lesion.engine.forward.runner import running
from lesion.engine.jobs.digests import digest, software
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.common import rounding
from lesion.methods.common.entry import entry_point
from lesion.methods.common.fidelity import HeldOut, dictionary_part, table_row
from lesion.methods.common.part import PartialResult
from lesion.methods.common.text import cut_text, too_few_tokens, window_length, with_text
from lesion.methods.training.options import TrainOptions
from lesion.results.result import Result
from lesion.sites import Site
from lesion.units import Kind, Target

_K = 32
_HISTORY_ROWS = 200


@entry_point(TrainOptions)
def train_dictionary(model: Model, options: TrainOptions) -> Result:
    """Train an SAE or a transcoder. Saving the result writes it to `dictionary/`.

    The activations and the progress are kept in the Hugging Face assets cache until the run ends. If it is
    cut short, the same call goes on from there.
    """
    recipe, objective = _plan(model, options)
    length, corpus = window_length(options, model), options.corpora.get("text")
    counts = math.ceil(options.tokens / (length - 1)), options.eval_windows
    used, kept = cut_text(model, corpus, length, counts, options, floor=0.1)
    with running(model) as runner:
        opened = options.opened and placing.settle_site(runner, options.opened, kept)
        objective = replace(objective, site=opened.site) if opened else objective
        held_out, part = HeldOut(runner, objective.site, kept, options.seed), PartialResult()
        if opened:
            placed = placing.place(runner, opened, kept, held_out.pair)
            part = dictionary_part("boost" if options.init is None else "init", opened, placed)
            recipe, objective = _building_on(placed.dictionary, recipe, objective, held_out, options)
        trained, history = _train(recipe, objective, used, held_out, options)
        part |= _measure(trained, objective, held_out, options) | history
        part |= PartialResult(
            {"text": "given" if corpus else "sampled", "n_eval_windows": len(kept), "length": length},
            warnings=[*_cautions(part.summary, options.tokens, recipe), *rounding.on_text(runner, kept)],
            subfolders={files.FOLDER: partial(files.write_dictionary, trained.to("cpu"))},
        )
    part = with_text(part, model, options, kept, fitted=options.private)
    return part.finish(options, model.describe(), _describe(part.summary, objective))


def _plan(model: Model, options: TrainOptions) -> tuple[Recipe, Objective]:
    """Refuse what does not fit the model, and fill in the sizes that were left out."""
    site, earlier = options.trained_site, options.opened
    site_values.check_site(model, site)
    if earlier:
        placing.check_place(model, earlier)
    features = options.features or 4 * site_values.width_of(model, site)
    if (k := options.k or min(_K, max(1, features // 4))) > features:
        raise LesionError(f"k is {k:,}, but there are only {features:,} features. Lower --k.")
    shared = ("epochs", "learning_rate", "tilt", "seed", "invariance")
    recipe = Recipe(features, options.activation or "topk", k, **{n: getattr(options, n) for n in shared})
    if not options.invariance:
        return recipe, Objective(site)
    layer = _next_layer(model, site, len(earlier.dictionary) if earlier else features)
    return recipe, Objective(site, next_layer=layer)


def _building_on(
    earlier: Dictionary, recipe: Recipe, objective: Objective, held_out: HeldOut, options: TrainOptions
) -> tuple[Recipe, Objective]:
    """Boost it or fine-tune it. Fine-tuning keeps a dictionary as sparse as it was on this text."""
    if options.init is None:
        return recipe, replace(objective, boosted=earlier)
    k = earlier.k or max(1, round(encode(earlier, *held_out.pair).firing_rates().sum()))
    recipe = replace(recipe, features=len(earlier), activation=earlier.activation, k=k)
    return recipe, replace(objective, start=earlier)


def _train(
    recipe: Recipe, objective: Objective, windows: Sequence[Tokens], held_out: HeldOut, options: TrainOptions
) -> tuple[Dictionary, PartialResult]:
    """Collect the activations and train, or go on with a run that was cut short. Also gives its history."""
    model, earlier = held_out.runner.model, objective.start or objective.boosted
    tokens = min(options.tokens, len(windows) * (len(windows[0]) - 1))
    # Hooks can change a wrapped model in ways that only its activations show.
    seen = hashlib.sha256(held_out.pair[1].numpy().data).hexdigest() if model.wrapped else None
    source = earlier and (earlier.digest(), earlier.centred, objective.start is None)
    data = seen, str(objective.site), np.array(windows), tokens
    with workspace(digest([software(), model.identity(), data, recipe, source])) as folder:
        path, progress = folder / "activations", options.progress.at(f"Collecting {tokens:,} activations")
        inputs, targets, steps = collect(held_out.runner, objective, windows, tokens, path, progress)
        penalty = Invariance(inputs, steps, recipe.features, model.device) if recipe.invariance else None
        trainer = Trainer(recipe, inputs, targets, model.device, objective.start, penalty)
        resume(trainer, folder, progress.at("Training"))
    history = _history(trainer.history.numpy(), tokens * recipe.epochs)
    summary = {"fvu_training": float(history["fvu"].iloc[-1]), "n_tokens": tokens, "n_steps": trainer.steps}
    return _labelled(trainer.dictionary, objective, model), PartialResult(summary, {"history": history})


def _measure(
    trained: Dictionary, objective: Objective, held_out: HeldOut, options: TrainOptions
) -> PartialResult:
    """Its fidelity, and that of any dictionary that it was built on."""
    encoded = encode(trained, *held_out.pair)
    outputs, rates = [encoded.reconstruct(Decoder.of(trained))], encoded.firing_rates()
    if earlier := objective.start or objective.boosted:
        before = encode(earlier, *held_out.pair).reconstruct(Decoder.of(earlier))
        outputs = [outputs[0] + before if objective.boosted else outputs[0], before]
    found = held_out.measure(outputs, options.progress.at("Measuring on held-out text"))
    about = placing.Placed(trained, objective.site, found["fvu"][0].value).describe()
    summary: dict[str, Any] = table_row(found, 0) | {
        "before": table_row(found, 1) if earlier else None,
        "active": float(rates.sum()),
        "silent": float((rates == 0).mean()),
        "dictionary": about | {"format": files.format_for(trained)},
    }
    features = pd.DataFrame({"feature": [f"F{index}" for index in range(len(rates))], "rate": rates})
    if options.private:  # What a published feature stands for can be looked up.
        features = pd.DataFrame({"rate": np.sort(rates)})
    return PartialResult(summary, {"features": features})


def _next_layer(model: Model, site: Site, features: int) -> int:
    """The layer whose step the invariance penalty is about."""
    if (layer := site.depth) is None or layer >= model.n_layers:
        raise LesionError(
            f"The invariance penalty needs a layer's input, which {site} is not. Use a site such as "
            f"{site.point.layer}.resid_pre."
        )
    model.check_target(Target(layer, Kind.ATTN_OUT))
    if features > MOST_FEATURES:
        raise LesionError(
            f"The invariance penalty fits a square matrix of all {features:,} features, and can take at most "
            f"{MOST_FEATURES:,}. Lower --features."
        )
    return layer


def _labelled(trained: Dictionary, objective: Objective, model: Model) -> Dictionary:
    """With what its file must say of where it belongs."""
    if objective.start:  # The features are no longer those that were published under this name.
        return replace(trained, config={k: v for k, v in trained.config.items() if k != "neuronpedia_id"})
    about = {"model_name": model.name, "model_from_pretrained_kwargs": {"center_writing_weights": False}}
    trained = replace(trained, site=objective.site, transcoder=not objective.copies, centred=False)
    if trained.transcoder and trained.k:  # Only recent releases of SAELens read these.
        trained, about = replace(trained, format="sparsify"), {}
    return replace(trained, config=about, boosts=objective.boosted.digest() if objective.boosted else None)


def _history(steps: Values, seen: int) -> pd.DataFrame:
    """Means over runs of steps."""
    parts = np.array_split(steps.astype(np.float64), min(len(steps), _HISTORY_ROWS))
    ends, means = np.cumsum([len(part) for part in parts]), np.array([part.mean(0) for part in parts])
    return pd.DataFrame(
        {"step": ends, "tokens_seen": ends * seen // len(steps), "fvu": means[:, 0], "active": means[:, 1]}
    )


def _describe(summary: dict[str, Any], objective: Objective) -> str:
    about, before = summary["dictionary"], summary["before"]
    kind = "booster" if objective.boosted else about["kind"]
    text = (
        f"A {about['n_features']:,}-feature {kind} at {about['site']} was "
        f"{'fine-tuned' if objective.start else 'trained'} on {summary['n_tokens']:,} tokens. "
        f"On held-out text it uses {summary['active']:.0f} features a token. "
        f"{'With the first dictionary it' if objective.boosted else 'It'} leaves {summary['fvu']:.0%} of the "
        f"variance unexplained, and changes the model's loss by {summary['delta_ce']:+.2f} nats when spliced "
        "in."
    )
    return text + (
        f" Before, those were {before['fvu']:.0%} and {before['delta_ce']:+.2f}." if before else ""
    )


def _cautions(summary: dict[str, Any], tokens: int, recipe: Recipe) -> Iterator[str]:
    yield from too_few_tokens(summary["n_tokens"], tokens)
    if summary["fvu"] > 1.5 * summary["fvu_training"] and not summary["before"]:
        yield (
            f"The unexplained variance is {summary['fvu_training']:.0%} on the training text and "
            f"{summary['fvu']:.0%} on held-out text. Use more tokens or fewer features."
        )
    if not 0.5 <= summary["active"] / recipe.k <= 2:
        yield (
            f"{summary['active']:.0f} features fire on a token, where {recipe.k} were aimed at. Train for "
            "longer."
        )
