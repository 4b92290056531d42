"""The Koopman spectrum of depth."""

import numpy as np

from lesion import Koopman, fit_spectrum
from lesion.data.corpus.corpus import Corpus, Document
from lesion.engine.forward.runner import running
from lesion.engine.measure.sampling import own_text
from lesion.engine.model.model import Model
from lesion.papers.options import GPT2
from lesion.papers.run import Reproduction
from lesion.papers.spectrum import ioi, replicas, saes, systems
from lesion.papers.spectrum.reported import LARGER, checks, claims
from lesion.results.result import Result

__all__ = ["PAPER", "checks", "claims", "measure"]

PAPER = "Dhor and Chen (arXiv 2608.10172)"
_WINDOWS = 1600


def measure(run: Reproduction) -> None:
    name = run.options.model or GPT2
    model = run.load(name)
    text = run.options.corpora.get("text") or _sampled(run, model)
    result = _converge(run, name, model, text)
    if name == GPT2:
        ioi.measure(run, model, result)
        saes.measure(run, model, text)
        systems.measure(run)
        middle = result.tables["layers"].iloc[len(result.summary["layers"]) // 2]
        fitted = Koopman(result, int(middle["layer"])).A
        systems.measure_ladder(run, fitted, result.summary["n_tokens"], middle["residual"])
        halved = fit_spectrum(
            model, text, size=len(fitted) // 2, windows=max(_WINDOWS // 4, 16), **run.keywords
        )
        run.log.add(f"{name} condition at half the size", halved.tables["layers"]["condition"].median())
        replicas.measure(run, text)
    del model
    for name, model in run.available(LARGER if run.full and not run.options.model else ()):
        _converge(run, name, model, text)


def _sampled(run: Reproduction, model: Model) -> Corpus:
    """Once, for all parts of the protocol."""
    progress = run.progress.at("Sampling text from the model")
    with running(model) as runner:
        windows = own_text(runner, 128, _WINDOWS + 64, run.seed, progress)
    texts = model.tokenizer.batch_decode(windows, skip_special_tokens=True)
    return Corpus(list(map(Document, texts)), "The sampled text")


def _converge(run: Reproduction, name: str, model: Model, text: Corpus) -> Result:
    result = fit_spectrum(model, text, windows=_WINDOWS * (5 if run.full else 1), **run.keywords)
    log, layers = run.log.under(name), result.tables["layers"].set_index("layer")
    log.warnings.extend(result.warnings)
    log.add("tokens", result.summary["n_tokens"])
    if result.summary["exponent"] is not None:
        log.add_column("exponent", result.summary, "exponent")
    log.add("condition", layers["condition"].median())
    errors = result.tables["eigenvalues"].groupby("layer")["error"].max()
    log.add("error over theorem", (errors / layers["bound"]).max())
    log.add("kurtosis ratio", np.median((layers["kurtosis"] + 3) / (layers["kurtosis_lifted"] + 3)))
    for layer, row in layers.iterrows():
        for column, value in row.items():
            log.add(f"layer {layer} {column}", value)
    return result
