"""Train dictionaries on one kind of text, and compare every way of carrying them over to another."""

from collections.abc import Mapping, Sequence

import numpy as np

from lesion.data.corpus import windows as cutting
from lesion.data.tokens.encoder import Encoder
from lesion.data.tokens.examples import Tokens
from lesion.dictionaries.codes import Decoder, Values, encode
from lesion.dictionaries.dictionary import Dictionary
from lesion.dictionaries.placing import Placed
from lesion.dictionaries.site_values import Pair, check_site, read_joined
from lesion.dictionaries.training import Recipe
from lesion.engine.forward.runner import Runner, running
from lesion.engine.measure.sampling import own_text
from lesion.methods.adaptation import causal, choice
from lesion.methods.adaptation.options import RefitOptions
from lesion.methods.adaptation.refit import Refitter, Setting
from lesion.methods.common.fidelity import HeldOut, table_row
from lesion.methods.common.text import encoder_of
from lesion.papers.dictionaries import texts
from lesion.papers.dictionaries.baselines import TILT, Baselines, Coded, coded
from lesion.papers.dictionaries.case_study import measure_classes
from lesion.papers.dictionaries.planted import measure_planted
from lesion.papers.dictionaries.reported import KINDS
from lesion.papers.dictionaries.theory import measure_mixtures, measure_theorem
from lesion.papers.options import GPT2
from lesion.papers.run import Reproduction
from lesion.sites import parse_site
from lesion.stats.seeds import stream

LENGTH = 128
WINDOWS = {"home": 512, "shift": 256, "choice": 16, "test": 32}
"""To train at home and on a shift, to choose on, and to measure on. `--full` takes 8 times as many."""
FITTED = 2048
# The paper fits 24,576 features on about 2,000 tokens.
_FEATURES_A_SAMPLE = 12
_PENALTIES = np.array([0.2, 0.1])
_TRAINED = ("fine-tuned", "retrained", "SAEBoost", "TERM", "FaithfulSAE")


def measure(run: Reproduction) -> None:
    model = run.load(run.options.model or GPT2)
    layer, width = 2 * model.n_layers // 3, model.anatomy.width
    sites, rank = [parse_site(f"{layer}.{name}") for name in ("resid_pre", "mlp_in")], min(64, width // 4)
    for site in sites:
        check_site(model, site)
    encoder, length = encoder_of(model), min(LENGTH, model.max_tokens or LENGTH)
    shifts = _shifted_texts(run, encoder, length)
    recipe = Recipe(width * (16 if run.full else 4), k=min(32, width // 4), seed=run.seed)
    baselines = [Baselines(site, recipe, model.device, run.progress) for site in sites]
    measure_planted(run.log)

    with running(model) as runner:
        trained, at_home = _train_at_home(run, runner, encoder, length, baselines)
        for shift, parts in shifts.items():
            pairs = list(read_joined(runner, sites, parts[0], run.progress.at("Collecting activations")))
            run.log.add(f"tokens for the baselines trained on {shift}", len(pairs[0][0]))
            for kind, trainer, dictionaries, pair in zip(KINDS, baselines, trained, pairs, strict=True):
                placed = Placed(dictionaries["fixed"], trainer.site, 0)
                test = HeldOut(runner, trainer.site, parts[2], run.seed)
                if (shift, kind) == ("domain", "SAE"):
                    directions = Decoder.of(placed.dictionary).directions
                    measure_mixtures(run.log, directions, at_home, pair[1].numpy(), rank)
                    measure_theorem(run.log, directions, _spread(run, pair, FITTED)[1].numpy(), test, rank)
                refits = _papers_refits(run, f"{kind} {shift}", placed.dictionary, pair, test, rank)
                refits |= _tuned_refits(run, runner, placed, parts)
                methods = {name: coded(dictionary, test.pair) for name, dictionary in dictionaries.items()}
                methods |= trainer.on_shift(dictionaries["fixed"], pair, test.pair)
                encoded, fixed = methods["fixed"]
                methods |= {name: (encoded, decoder) for name, decoder in refits.items()}
                _compare(run, kind, shift, test, methods)
                if shift == "misleading":
                    measure_classes(run.log.under(kind), runner, encoder, placed, {"fixed": fixed} | refits)


def _count(run: Reproduction, use: str) -> int:
    return WINDOWS[use] * (8 if run.full else 1)


def _shifted_texts(run: Reproduction, encoder: Encoder, length: int) -> dict[str, list[cutting.Windows]]:
    """For each shift, the windows to train on, to choose on and to measure on."""
    given, sizes = run.options.corpora, [_count(run, use) for use in ("shift", "choice", "test")]
    corpora = {
        "domain": given.get("eval_text") or texts.python_source(),
        "misleading": texts.misleading(sum(sizes) * length // 16, run.seed),
        "time": texts.recent(sum(sizes) * length // 12, run.seed),
    } | ({"other": given["shift"]} if "shift" in given else {})
    shifts = {}
    for name, corpus in corpora.items():
        shifts[name] = cutting.split_windows(corpus, encoder, length, sizes, run.seed)
        cutting.check_enough(corpus, shifts[name][1:], length)
    return shifts


def _train_at_home(
    run: Reproduction, runner: Runner, encoder: Encoder, length: int, baselines: Sequence[Baselines]
) -> tuple[list[dict[str, Dictionary]], Values]:
    """For each site, the dictionaries that never see a shift. And the first site's activations at home."""
    text, count = run.options.corpora.get("text"), _count(run, "home")
    home = text and cutting.windows(text, encoder, length, count)
    sampled = own_text(runner, length, count, run.seed, run.progress.at("Sampling text from the model"))
    sites, collecting = [trainer.site for trainer in baselines], run.progress.at("Collecting activations")
    pairs = list(read_joined(runner, sites, home or sampled, collecting))
    at_home = pairs[0][1].numpy()
    run.log.add("tokens for fixed, TERM and FaithfulSAE", len(at_home))
    trained = [
        {"fixed": trainer.train("fixed", pair), "TERM": trainer.train("TERM", pair, tilt=TILT)}
        for trainer, pair in zip(baselines, pairs, strict=True)
    ]
    if home:
        pairs = list(read_joined(runner, sites, sampled, collecting))
        for trainer, dictionaries, pair in zip(baselines, trained, pairs, strict=True):
            dictionaries["FaithfulSAE"] = trainer.train("FaithfulSAE", pair)
    else:
        run.log.warnings.append(
            "With no --text, the fixed dictionaries were trained on the model's own text, as FaithfulSAE is."
        )
    return trained, at_home


def _spread(run: Reproduction, pair: Pair, count: int) -> Pair:
    """Tokens from all over the text. The paper takes each from a sequence of its own."""
    rows = stream(run.seed, "fitted tokens").permutation(len(pair[0]))[:count].tolist()
    return pair[0][rows], pair[1][rows]


def _papers_refits(
    run: Reproduction, case: str, fixed: Dictionary, pair: Pair, test: HeldOut, rank: int
) -> dict[str, Decoder]:
    """GAE as its code has it, as its objective is written, and its first step alone."""
    original, encoded = Decoder.of(fixed), encode(fixed, *test.pair)
    papers, found = max(len(original.directions) // _FEATURES_A_SAMPLE, 2), {}
    for count in sorted({papers, 4 * papers, FITTED, 4 * FITTED}):
        refitter = Refitter(original, [encode(fixed, *_spread(run, pair, count))])
        decoder = refitter.fit(Setting("gae", rank, *_PENALTIES))
        run.log.add(f"{case} fvu of GAE on {count} tokens", encoded.fvu(decoder))
        if count == papers:
            found["GAE"] = decoder
        if count == FITTED:
            found["GAE on more tokens"] = decoder
            found["GAE on the mean loss"] = refitter.fit(Setting("gae", rank, *_PENALTIES * count))
            found["rotation"] = refitter.fit(Setting("rotation", rank))
            for wider in (rank // 2, 4 * rank, 11 * len(original.bias) // 12):
                run.log.add(
                    f"{case} fvu of the rotation at rank {wider}",
                    encoded.fvu(refitter.fit(Setting("rotation", wider))),
                )
    return found


def _tuned_refits(
    run: Reproduction, runner: Runner, placed: Placed, parts: Sequence[Sequence[Tokens]]
) -> dict[str, Decoder]:
    options = RefitOptions(tokens=FITTED, seed=run.seed, progress=run.progress.shown)
    fits = choice.fit_and_choose(placed, parts[0], HeldOut(runner, placed.site, parts[1], run.seed), options)
    names = {"tuned GAE": "gae", "ridge": "ridge", "chosen": "chosen"}
    return {name: fits.refitter.fit(fits.settings[key]) for name, key in names.items()}


def _compare(run: Reproduction, kind: str, shift: str, test: HeldOut, methods: Mapping[str, Coded]) -> None:
    progress, names = run.progress.at(f"Measuring the {kind} on {shift} text"), list(methods)
    found = test.measure([encoded.reconstruct(decoder) for encoded, decoder in methods.values()], progress)
    explanations = [causal.explain(test, *method) for method in methods.values()]
    found |= causal.causal_metrics(test, explanations, progress)
    judged = shift == "domain" and "eval_text" in run.options.corpora and not run.options.model
    for place, name in enumerate(names):
        row = table_row(found, place)
        for key in found:
            for label in [shift] + ["finance"] * (judged and kind == "SAE" and key in ("naopc", "ncomp")):
                run.log.add_column(f"{kind} {label} {name} {key}", row, key)

    def difference(key: str, quantity: str, first: str, second: str, *, share: bool = False) -> None:
        a, b = (found[quantity][names.index(name)] for name in (first, second))
        gap = a.minus(b, test.bootstrap)
        gap = gap.over(a, test.bootstrap) if share else gap
        run.log.add(f"{kind} {shift} {key}", gap.value, gap.low, gap.high)

    naopc = {name: estimate.value for name, estimate in zip(names, found["naopc"], strict=True)}
    best = max((name for name in _TRAINED if name in methods), key=naopc.__getitem__)
    difference("GAE over fixed", "naopc", "GAE", "fixed")
    difference("GAE over trained", "naopc", "GAE", best)
    difference("rotation", "kl", "ridge", "tuned GAE")
    for name in ("GAE", "chosen"):
        difference(f"{name} reduction", "delta_ce", "fixed", name, share=True)
