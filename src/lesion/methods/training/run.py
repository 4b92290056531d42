"""The entry point: cut the text, collect activations, train, and measure on held-out text."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd

from lesion.data.corpus import windows as cutting
from lesion.data.corpus.corpus import Corpus, TextLike, read_texts
from lesion.data.tokens.encoder import Encoder
from lesion.dictionaries import files, placing, site_values
from lesion.dictionaries.activations import Lesson, collect
from lesion.dictionaries.codes import Decoder, encode
from lesion.dictionaries.dictionary import Dictionary
from lesion.dictionaries.files import DictionaryLike, Opened
from lesion.dictionaries.invariance import MOST_FEATURES, Invariance
from lesion.dictionaries.training import Recipe, Trainer
from lesion.dictionaries.workspace import workspace
from lesion.engine.forward.runner import running
from lesion.engine.jobs.digests import digest, software
from lesion.engine.loading.loading import refreshed
from lesion.engine.measure.sampling import own_text
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.common import privacy, rounding
from lesion.methods.common.fidelity import HeldOut
from lesion.methods.training.request import check_request
from lesion.progress import Progress
from lesion.results.provenance import provenance
from lesion.results.result import Result
from lesion.sites import Site, parse_site
from lesion.units import Kind, Target

_K = 32
_HISTORY_ROWS = 200


def train_dictionary(
    model: Model,
    text: TextLike | Corpus | None = None,
    *,
    site: str | None = None,
    activation: Literal["topk", "relu"] | None = None,
    features: int | None = None,
    k: int | None = None,
    tokens: int = 200_000,
    epochs: int = 4,
    learning_rate: float = 0.2,
    tilt: float = 0.0,
    invariance: float = 0.0,
    init: DictionaryLike | Opened | None = None,
    boost: DictionaryLike | Opened | None = None,
    text_column: str | None = None,
    group_by: str | None = None,
    length: int = 128,
    eval_windows: int = 16,
    keep_text: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """Train an SAE or a transcoder. Saving the result writes it to `dictionary/`.

    The activations and the progress are kept in the Hugging Face assets cache until the run ends. If it is
    cut short, the same call goes on from there.

    Args:
        model: From `lesion.load` or `lesion.wrap`.
        text: A file, a folder, a DataFrame, or an iterable of strings or records. By default the model
            writes some.
        site: An SAE's activation, such as `6.resid_pre`, or a transcoder's input, such as `6.mlp_in`.
        activation: `topk` (the default) or `relu`.
        features: How many. By default four times the site's width.
        k: How many fire on a token, by default 32. For `relu`, an L1 penalty steers the mean there.
        tokens: How many different tokens to train on.
        epochs: How often each of them is seen.
        learning_rate: Adam's peak step, as a share of the typical size of each weight.
        tilt: Above 0, badly reconstructed tokens count for more.
        invariance: Above 0, favour codes that the next layer moves linearly. For the residual stream only.
        init: A dictionary to fine-tune, as `lesion.adapt_dictionary` takes it.
        boost: A dictionary whose error the new one learns to predict.
        text_column: The column that holds the text, if it is a table with none named `text`.
        group_by: A column of `text` whose groups must stay on one side of the held-out split.
        length: Tokens in a window, at most the model's context.
        eval_windows: How many to hold out and measure on.
        keep_text: False keeps the text's tokens, and which features fire on them, out of the result.
        seed: Fixes the split, the initial weights and the order of the batches.
        progress: Report progress on stderr.

    Raises:
        LesionError: For bad input, with its cause.
    """
    model = refreshed(model)
    asked: dict[str, Any] = {"site": site, "activation": activation, "features": features, "k": k}
    asked |= {"tokens": tokens, "epochs": epochs, "learning_rate": learning_rate, "tilt": tilt}
    asked |= {"invariance": invariance, "length": length, "eval_windows": eval_windows, "seed": seed}
    check_request(**asked, init=init, boost=boost)
    asked = {name: value.item() if isinstance(value, np.generic) else value for name, value in asked.items()}
    corpus, seed = read_texts(text, None, text_column, group_by).get("text"), int(seed)
    given = {
        role: files.open_dictionary(own, site)
        for role, own in (("init", init), ("boost", boost))
        if own is not None
    }
    earlier = next(iter(given.values()), None)
    where = earlier.site if earlier else parse_site(site)
    site_values.check_site(model, where)
    if private := corpus is not None and not keep_text:
        privacy.check_site(where)
    if earlier:
        placing.check_place(model, earlier)
    recipe = _recipe(asked, site_values.width_of(model, where))
    through = (
        _next_layer(model, where, len(earlier.dictionary) if earlier else recipe.features)
        if invariance
        else None
    )
    shown, size = Progress(shown=progress), min(int(length), model.max_tokens or length)
    encoder = Encoder(model.tokenizer, False, model.max_tokens, model.anatomy.vocabulary)
    counts, about_model = (math.ceil(tokens / (size - 1)), int(eval_windows)), model.describe()

    with running(model) as runner:
        if corpus is None:
            sampled = own_text(runner, size, sum(counts), seed, shown.at("Sampling text from the model"))
            used, kept = sampled[: counts[0]], sampled[counts[0] :]
        else:
            used, kept = cutting.split_windows(corpus, encoder, size, counts, seed, floor=0.1)
            cutting.check_enough(corpus, [kept], size)
        held_out, total = HeldOut(runner, where, kept, seed), min(int(tokens), len(used) * (size - 1))
        placed = earlier and placing.place(runner, earlier, kept, held_out.pair)
        base = placed.dictionary if placed else None
        lesson = Lesson(
            where, base if init is not None else None, base if boost is not None else None, through
        )
        before = base and encode(base, *held_out.pair)
        if lesson.start and before:
            recipe = _like(recipe, lesson.start, before.firing_rates().sum())
        # Hooks can change a wrapped model in ways that only its activations show.
        seen = hashlib.sha256(held_out.pair[1].numpy().data).hexdigest() if model.wrapped else None
        text_digest = hashlib.sha256(np.array(used).data).hexdigest()
        sources = {role: own.dictionary.digest() for role, own in given.items()}
        computing = digest([software(), model.identity(), bool(base and base.centred)])
        with workspace([computing, seen, str(where), text_digest, total, asdict(recipe), sources]) as space:
            stage = shown.at(f"Collecting {total:,} activations")
            inputs, targets, steps = collect(runner, lesson, used, total, space, stage)
            penalty = Invariance(inputs, steps, recipe.features, model.device) if invariance else None
            trainer = Trainer(recipe, inputs, targets, model.device, lesson.start, penalty)
            space.train(trainer, shown.at("Training"))
        trained = _labelled(trainer.dictionary, lesson, model)
        after = encode(trained, *held_out.pair)
        outputs = [after.reconstruct(Decoder.of(trained))]
        if base and before:
            outputs.append(before.reconstruct(Decoder.of(base)))
            outputs[0] = outputs[0] + outputs[1] if lesson.boosted else outputs[0]
        rows = held_out.table(outputs, shown.at("Measuring on held-out text")).to_dict("records")
        noise = rounding.on_text(runner, kept)

    rates, history = after.firing_rates(), _history(trainer.history.numpy(), total * recipe.epochs)
    summary: dict[str, Any] = {
        **{str(name): value for name, value in rows[0].items()},
        "before": rows[1] if base else None,
        "fvu_training": float(history["fvu"].iloc[-1]),
        "active": float(rates.sum()),
        "silent": float((rates == 0).mean()),
        "dictionary": placing.Placed(trained, where, rows[0]["fvu"]).describe()
        | {"format": files.format_for(trained)},
        "text": "sampled" if corpus is None else "given",
        "n_tokens": total,
        "n_steps": trainer.steps,
        "n_eval_windows": len(kept),
        "length": size,
    }
    tables = {
        "history": history,
        "features": pd.DataFrame({"feature": [f"F{i}" for i in range(len(rates))], "rate": rates}),
    }
    if private:  # What a published feature stands for can be looked up.
        tables["features"] = pd.DataFrame({"rate": np.sort(rates)})
    settings = {"text": corpus and corpus.path} | asked | {"init": None, "boost": None}
    settings |= {role: own.path for role, own in given.items()}
    return Result(
        kind="train-dictionary",
        summary={"finding": _describe(summary, lesson)} | summary,
        settings=settings | {"text_column": text_column, "group_by": group_by, "keep_text": bool(keep_text)},
        provenance=provenance(about_model, ({"text": corpus.digest} if corpus else {}) | sources, seed)
        | (earlier.provenance if earlier else {}),
        warnings=[
            *(corpus.warnings if corpus else ()),
            *(placed.warnings if placed else ()),
            *_cautions(summary, int(tokens), recipe),
            *noise,
            *[privacy.caution(files.FOLDER)] * private,
        ],
        tables=tables | ({"text": cutting.shown(kept, encoder)} if keep_text else {}),
        _attachments={files.FOLDER: partial(files.write_dictionary, trained.to("cpu"))},
    )


def _recipe(asked: dict[str, Any], width: int) -> Recipe:
    features = asked["features"] or 4 * width
    if (k := asked["k"] or min(_K, max(1, features // 4))) > features:
        raise LesionError(f"k is {k:,}, but there are only {features:,} features. Lower --k.")
    return Recipe(
        features,
        asked["activation"] or "topk",
        k,
        asked["epochs"],
        float(asked["learning_rate"]),
        float(asked["tilt"]),
        seed=asked["seed"],
        invariance=float(asked["invariance"]),
    )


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


def _like(recipe: Recipe, start: Dictionary, active: float) -> Recipe:
    """Fine-tuning keeps a dictionary as sparse as it was on this text."""
    return replace(
        recipe, features=len(start), activation=start.activation, k=start.k or max(1, round(active))
    )


def _labelled(trained: Dictionary, lesson: Lesson, model: Model) -> Dictionary:
    if lesson.start:  # The features are no longer those that were published under this name.
        return replace(trained, config={k: v for k, v in trained.config.items() if k != "neuronpedia_id"})
    about = {"model_name": model.name, "model_from_pretrained_kwargs": {"center_writing_weights": False}}
    boosts = lesson.boosted and lesson.boosted.digest()
    return replace(
        trained,
        site=lesson.site,
        transcoder=not lesson.copies,
        centred=False,
        config=about,
        boosts=boosts or None,
    )


def _history(steps: "np.ndarray[Any, Any]", seen: int) -> pd.DataFrame:
    """Means over runs of steps."""
    parts = np.array_split(steps.astype(np.float64), min(len(steps), _HISTORY_ROWS))
    ends, means = np.cumsum([len(part) for part in parts]), np.array([part.mean(0) for part in parts])
    return pd.DataFrame(
        {"step": ends, "tokens_seen": ends * seen // len(steps), "fvu": means[:, 0], "active": means[:, 1]}
    )


def _describe(summary: dict[str, Any], lesson: Lesson) -> str:
    about, before = summary["dictionary"], summary["before"]
    kind = "booster" if lesson.boosted else about["kind"]
    text = (
        f"A {about['n_features']:,}-feature {kind} at {about['site']} was "
        f"{'fine-tuned' if lesson.start else 'trained'} on {summary['n_tokens']:,} tokens. On held-out text "
        f"it uses {summary['active']:.0f} features a token. "
        f"{'With the first dictionary it' if lesson.boosted else 'It'} leaves {summary['fvu']:.0%} of the "
        f"variance unexplained, and changes the model's loss by {summary['delta_ce']:+.2f} nats when spliced "
        "in."
    )
    return text + (
        f" Before, those were {before['fvu']:.0%} and {before['delta_ce']:+.2f}." if before else ""
    )


def _cautions(summary: dict[str, Any], tokens: int, recipe: Recipe) -> Iterator[str]:
    if summary["n_tokens"] < 0.9 * tokens:
        yield f"The text gave only {summary['n_tokens']:,} of the {tokens:,} tokens that were asked for."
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
