"""Train dictionaries on one kind of text, and compare every way of carrying them over to another."""

from collections.abc import Mapping, Sequence

from lesion.data.corpus import windows as cutting
from lesion.data.tokens.encoder import Encoder
from lesion.data.tokens.examples import Tokens
from lesion.dictionaries.codes import Decoder
from lesion.dictionaries.placing import Placed
from lesion.dictionaries.site_values import check_site
from lesion.dictionaries.training import Recipe
from lesion.engine.forward.runner import Runner, running
from lesion.engine.measure.sampling import own_text
from lesion.methods.adaptation import causal, choice
from lesion.methods.adaptation.options import RefitOptions
from lesion.methods.adaptation.refit import Setting
from lesion.methods.common.fidelity import HeldOut, table_row
from lesion.papers.dictionaries import texts
from lesion.papers.dictionaries.baselines import TILT, Coded, Teacher, activations, coded
from lesion.papers.dictionaries.case_study import measure_classes
from lesion.papers.dictionaries.reported import KINDS
from lesion.papers.dictionaries.theory import measure_mixtures
from lesion.papers.protocol import GPT2, Run
from lesion.sites import parse_site

LENGTH = 128
WINDOWS = {"home": 512, "shift": 256, "choice": 16, "test": 32}
"""To train at home and on a shift, to choose on, and to measure on. `--full` takes 8 times as many."""
FITTED = 2048
_TRAINED = ("fine-tuned", "retrained", "SAEBoost", "TERM", "FaithfulSAE")


def measure(run: Run) -> None:
    model = run.load(run.model or GPT2)
    layer, width = 2 * model.n_layers // 3, model.anatomy.width
    sites, rank = [parse_site(f"{layer}.{name}") for name in ("resid_pre", "mlp_in")], min(64, width // 4)
    for site in sites:
        check_site(model, site)
    counts = {name: count * (8 if run.full else 1) for name, count in WINDOWS.items()}
    length = min(LENGTH, model.max_tokens or LENGTH)
    encoder = Encoder(model.tokenizer, False, model.max_tokens, model.anatomy.vocabulary)
    sizes = counts["shift"], counts["choice"], counts["test"]
    corpora = {
        "domain": run.texts.get("eval_text") or texts.python_source(),
        "misleading": texts.misleading(sum(sizes) * length // 16, run.seed),
    } | ({"other": run.texts["shift"]} if "shift" in run.texts else {})
    shifts = {
        name: cutting.split_windows(own, encoder, length, sizes, run.seed) for name, own in corpora.items()
    }
    for name, corpus in corpora.items():
        cutting.check_enough(corpus, shifts[name][1:], length)
    home = (
        cutting.windows(run.texts["text"], encoder, length, counts["home"]) if "text" in run.texts else None
    )
    recipe = Recipe(width * (16 if run.full else 4), k=min(32, width // 4), seed=run.seed)
    teachers = [Teacher(site, recipe, model.device, run.progress) for site in sites]

    with running(model) as runner:
        collecting = run.progress.at("Collecting activations")
        sampled = own_text(
            runner, length, counts["home"], run.seed, run.progress.at("Sampling text from the model")
        )
        pairs, trained = activations(runner, sites, home or sampled, collecting), []
        run.log.add("tokens for fixed, TERM and FaithfulSAE", run.seed, len(pairs[0][0]))
        for teacher, pair in zip(teachers, pairs, strict=True):
            trained.append(
                {"fixed": teacher.train("fixed", pair), "TERM": teacher.train("TERM", pair, tilt=TILT)}
            )
        at_home = pairs[0][1].numpy()
        if home:
            pairs = activations(runner, sites, sampled, collecting)
            for teacher, own, pair in zip(teachers, trained, pairs, strict=True):
                own["FaithfulSAE"] = teacher.train("FaithfulSAE", pair)
        else:
            run.log.warnings.append(
                "With no --text, the fixed dictionaries were trained on the model's own text, as FaithfulSAE "
                "is."
            )
        for shift, parts in shifts.items():
            pairs = activations(runner, sites, parts[0], collecting)
            run.log.add(f"tokens for the baselines trained on {shift}", run.seed, len(pairs[0][0]))
            if shift == "domain":
                measure_mixtures(
                    run, Decoder.of(trained[0]["fixed"]).directions, at_home, pairs[0][1].numpy(), rank
                )
            for kind, teacher, own, pair in zip(KINDS, teachers, trained, pairs, strict=True):
                placed, test = (
                    Placed(own["fixed"], teacher.site, 0),
                    HeldOut(runner, teacher.site, parts[2], run.seed),
                )
                refits = _refits(run, runner, placed, parts, rank)
                methods = {name: coded(dictionary, test.pair) for name, dictionary in own.items()}
                methods |= teacher.on_shift(own["fixed"], pair, test.pair)
                methods |= {name: (methods["fixed"][0], decoder) for name, decoder in refits.items()}
                _compare(run, kind, shift, test, methods)
                if shift == "misleading":
                    measure_classes(
                        run, runner, encoder, placed, kind, {"fixed": methods["fixed"][1]} | refits
                    )


def _refits(
    run: Run, runner: Runner, placed: Placed, parts: Sequence[Sequence[Tokens]], rank: int
) -> dict[str, Decoder]:
    options = RefitOptions(tokens=FITTED, seed=run.seed, progress=run.progress.shown)
    fits = choice.fit_and_choose(placed, parts[0], HeldOut(runner, placed.site, parts[1], run.seed), options)
    settings = {"GAE": Setting("gae", rank, 0.2, 0.1), "tuned GAE": fits.settings["gae"]}
    settings |= {name: fits.settings[name] for name in ("ridge", "chosen")}
    return {name: fits.refitter.fit(setting) for name, setting in settings.items()}


def _compare(run: Run, kind: str, shift: str, test: HeldOut, methods: Mapping[str, Coded]) -> None:
    stage, names = run.progress.at(f"Measuring the {kind} on {shift} text"), list(methods)
    found = test.measure([encoded.reconstruct(decoder) for encoded, decoder in methods.values()], stage)
    found |= causal.causal_metrics(test, [causal.explain(test, *own) for own in methods.values()], stage)
    judged = shift == "domain" and "eval_text" in run.texts and not run.model
    for place, name in enumerate(names):
        row = table_row(found, place)
        for key in found:
            for label in [shift] + ["finance"] * (judged and kind == "SAE" and key in ("naopc", "ncomp")):
                run.log.add(
                    f"{kind} {label} {name} {key}", run.seed, row[key], row[f"{key}_low"], row[f"{key}_high"]
                )

    def log(key: str, quantity: str, first: str, second: str, *, share: bool = False) -> None:
        a, b = (found[quantity][names.index(name)] for name in (first, second))
        value = (a.value - b.value) / (a.value if share else 1)
        draws = (a.draws - b.draws) / (a.draws if share else 1)
        run.log.add(f"{kind} {shift} {key}", run.seed, value, *test.bootstrap.interval(draws))

    best = max(
        (name for name in _TRAINED if name in methods),
        key=lambda name: found["naopc"][names.index(name)].value,
    )
    log("GAE over fixed", "naopc", "GAE", "fixed")
    log("GAE over trained", "naopc", "GAE", best)
    log("rotation", "kl", "ridge", "tuned GAE")
    for name in ("GAE", "chosen"):
        log(f"{name} reduction", "delta_ce", "fixed", name, share=True)
