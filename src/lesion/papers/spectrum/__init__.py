"""The Koopman spectrum of depth."""

import numpy as np

from lesion import fit_spectrum
from lesion.data.corpus.corpus import Corpus, Document
from lesion.engine.forward.runner import running
from lesion.engine.measure.sampling import own_text
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.papers.protocol import GPT2, Run
from lesion.papers.spectrum import ioi, replicas, saes, systems
from lesion.papers.spectrum.reported import LARGER, checks, claims
from lesion.results.result import Result

__all__ = ["PAPER", "checks", "claims", "measure"]

PAPER = "Dhor and Chen (arXiv 2608.10172)"
_WINDOWS = 1600


def measure(run: Run) -> None:
    if "eval_text" in run.texts:
        raise LesionError("The spectrum protocol holds out its own text. Leave out --eval-text.")
    name = run.model or GPT2
    model = run.load(name)
    text = run.texts.get("text") or _sampled(run, model)
    result = _converge(run, name, model, text)
    if name == GPT2:
        ioi.measure(run, model, result)
        saes.measure(run, model, text)
        systems.measure(run)
        replicas.measure(run, text)
    del model
    for name, model in run.available(LARGER if run.full and not run.model else ()):
        _converge(run, name, model, text)


def _sampled(run: Run, model: Model) -> Corpus:
    """Once, for all parts of the protocol."""
    with running(model) as runner:
        windows = own_text(
            runner, 128, _WINDOWS + 64, run.seed, run.progress.at("Sampling text from the model")
        )
    return Corpus(
        list(map(Document, model.tokenizer.batch_decode(windows, skip_special_tokens=True))),
        "The sampled text",
    )


def _converge(run: Run, name: str, model: Model, text: Corpus) -> Result:
    result = fit_spectrum(
        model, text, windows=_WINDOWS * (5 if run.full else 1), seed=run.seed, progress=run.progress.shown
    )
    summary, layers = result.summary, result.tables["layers"].set_index("layer")
    run.log.warnings.extend(result.warnings)
    run.log.add(f"{name} tokens", run.seed, summary["n_tokens"])
    if summary["exponent"] is not None:
        run.log.add(
            f"{name} exponent", run.seed, *(summary[f"exponent{end}"] for end in ("", "_low", "_high"))
        )
    run.log.add(f"{name} condition", run.seed, layers["condition"].median())
    run.log.add(
        f"{name} kurtosis ratio",
        run.seed,
        np.median((layers["kurtosis"] + 3) / (layers["kurtosis_lifted"] + 3)),
    )
    for layer, row in layers.iterrows():
        for column, value in row.items():
            run.log.add(f"{name} layer {layer} {column}", run.seed, value)
    return result
