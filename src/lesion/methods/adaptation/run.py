"""The entry point: cut the text, diagnose, mend, and gather the result."""

import math
from dataclasses import asdict, replace
from functools import partial
from typing import Literal

from lesion.data.corpus import windows as cutting
from lesion.data.corpus.corpus import Corpus, TextLike, read_pair
from lesion.data.tokens.encoder import Encoder
from lesion.dictionaries import files, placing
from lesion.dictionaries.codes import Decoder, encode
from lesion.dictionaries.files import DictionaryLike, Opened
from lesion.engine.forward.runner import running
from lesion.engine.loading.loading import refreshed
from lesion.engine.measure.sampling import own_text
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.adaptation import comparison, finding, mending
from lesion.methods.adaptation.diagnosis import Domain, diagnose, worst_tokens
from lesion.methods.adaptation.request import read_request
from lesion.methods.common import privacy, rounding
from lesion.methods.common.fidelity import HeldOut
from lesion.methods.common.part import PartialResult
from lesion.progress import Progress
from lesion.results.provenance import provenance
from lesion.results.result import Result

_PAPERS_RANK = 64


def adapt_dictionary(
    model: Model,
    dictionary: DictionaryLike | Opened,
    text: TextLike | Corpus,
    *,
    reference: TextLike | Corpus | None = None,
    site: str | None = None,
    diagnose_only: bool = False,
    method: Literal["auto", "gae", "ridge", "bias"] = "auto",
    rank: int | None = None,
    penalty: float | None = None,
    geometry_penalty: float | None = None,
    tokens: int = 8192,
    text_column: str | None = None,
    group_by: str | None = None,
    length: int = 128,
    eval_windows: int = 32,
    keep_text: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """Test whether an SAE or a transcoder holds on new text, and refit its decoder there.

    The encoder is frozen, so every feature fires where it did. What it writes may change, and the result says
    by how much. Saving the result writes the adapted dictionary to `dictionary/`. The input is never changed.

    Args:
        model: From `lesion.load` or `lesion.wrap`.
        dictionary: A folder in the format of SAELens, sparsify, Gemma Scope or dictionary_learning; or
            `OWNER/REPOSITORY/SUBFOLDER` on the hub; or a result that holds a dictionary.
        text: From the new domain: a file, a folder, a DataFrame, or an iterable of strings or records.
        reference: Text like the dictionary's training text. By default the model writes some, as a proxy.
        site: Where the dictionary sits, such as `6.resid_pre`, if its file does not say.
        diagnose_only: Measure the loss of fidelity, and fit nothing.
        method: What to save. `auto` chooses on held-out text, and may leave the dictionary as it is.
        rank: Of the subspaces, for the gap and for GAE. By default 64 for the gap, and chosen for GAE.
        penalty: The pull towards the old directions, against a sum of squared errors. By default chosen.
        geometry_penalty: GAE's pull towards the active subspace. By default half of `penalty`.
        tokens: How many to fit on. The paper uses 2,048.
        text_column: The column that holds the text, if it is a table with none named `text`.
        group_by: A column of `text` whose groups must each stay in one of the three splits.
        length: Tokens in a window, at most the model's context.
        eval_windows: How many give the final figures. Half as many are used for choosing.
        keep_text: False keeps the text's tokens, and the features that fire on them, out of the result.
        seed: Fixes the splits and every random draw.
        progress: Report progress on stderr.

    Raises:
        LesionError: For bad input, with its cause.
    """
    model = refreshed(model)
    request = read_request(
        method=method,
        rank=rank,
        penalty=penalty,
        geometry_penalty=geometry_penalty,
        tokens=tokens,
        diagnose_only=diagnose_only,
        length=length,
        eval_windows=eval_windows,
        seed=seed,
    )
    corpus, ordinary = read_pair(text, reference, text_column, group_by)
    opened = files.open_dictionary(dictionary, site)
    placing.check_place(model, opened)
    if not (keep_text or request.diagnose_only):
        privacy.check_site(opened.site)
    original, seed, shown = Decoder.of(opened.dictionary), request.seed, Progress(shown=progress)
    most = min(original.directions.shape)
    if (gap_rank := request.rank or min(_PAPERS_RANK, max(1, most // 4))) > most:
        raise LesionError(f"The rank is {gap_rank:,}, but the dictionary spans at most {most:,} dimensions.")
    size = min(request.length, model.max_tokens or request.length)
    encoder = Encoder(model.tokenizer, False, model.max_tokens, model.anatomy.vocabulary)
    counts = math.ceil(request.tokens / (size - 1)), max(2, request.eval_windows // 2), request.eval_windows
    if request.diagnose_only:
        fitted = choosing = tested = cutting.windows(corpus, encoder, size, request.eval_windows)
    else:
        fitted, choosing, tested = cutting.split_windows(corpus, encoder, size, counts, seed, floor=0.1)
    cutting.check_enough(corpus, [choosing, tested], size)
    familiar = ordinary and cutting.windows(ordinary, encoder, size, request.eval_windows)
    if ordinary and familiar:
        cutting.check_enough(ordinary, [familiar], size)

    with running(model) as runner:
        stage = shown.at("Sampling reference text from the model")
        home = HeldOut(
            runner, opened.site, familiar or own_text(runner, size, counts[2], seed, stage), seed, counts[2]
        )
        placed = placing.place(runner, opened, home.windows, home.pair)
        test = HeldOut(runner, opened.site, tested, seed)
        known, new = (encode(placed.dictionary, *own.pair) for own in (home, test))
        at_home = home.measure([known.reconstruct(original)], shown.at("Measuring on the reference text"))
        mended, noise = None, rounding.on_text(runner, tested)
        if request.diagnose_only:
            fidelity = test.measure([new.reconstruct(original)], shown.at("Measuring on the new text"))
        else:
            fits = mending.fit(placed, fitted, HeldOut(runner, opened.site, choosing, seed), request, shown)
            mended = comparison.compare(fits, test, new, gap_rank, encoder, shown)
            fidelity = {name: mended.estimates[name] for name in at_home}
    domain, attachments = Domain(test, new, fidelity), {}
    part = diagnose(domain, Domain(home, known, at_home), original, gap_rank, proxy=not ordinary)
    part |= PartialResult(dict.fromkeys(("chosen", "rotation", "n_tokens", "silent_in_fit")))
    if mended:
        features = part.tables["features"].assign(**mended.by_feature)
        part |= mended.part | PartialResult(tables={"features": features})
        adapted = mended.chosen.put_in(replace(opened.dictionary, centred=placed.dictionary.centred))
        attachments[files.FOLDER] = partial(files.write_dictionary, adapted)
    if keep_text:
        part |= PartialResult(
            tables={
                "worst_tokens": worst_tokens(domain, original, encoder),
                "text": cutting.shown(tested, encoder),
            }
        )
    else:  # What a feature stands for can be looked up.
        tables = {name: table for name, table in part.tables.items() if name not in ("features", "moved")}
        refitted = mended and part.summary["chosen"]["method"] != "fixed"
        part = replace(part, tables=tables) | PartialResult(
            warnings=[privacy.caution(files.FOLDER)] * bool(refitted)
        )

    summary = part.summary | {
        "dictionary": placed.describe(),
        "reference": "given" if ordinary else "proxy",
        "n_eval_windows": len(tested),
        "n_reference_windows": len(home.windows),
        "length": size,
    }
    corpora = {"text": corpus} | ({"reference": ordinary} if ordinary else {})
    inputs = {"dictionary": opened.dictionary.digest()} | {role: own.digest for role, own in corpora.items()}
    return Result(
        kind="adapt",
        summary={"finding": finding.describe(summary)} | summary,
        settings={"dictionary": opened.path, "text": corpus.path, "reference": ordinary and ordinary.path}
        | {"site": opened.site_given, **asdict(request)}
        | {"text_column": text_column, "group_by": group_by, "keep_text": bool(keep_text)},
        provenance=provenance(model.describe(), inputs, seed) | opened.provenance,
        warnings=[
            *dict.fromkeys(warning for own in corpora.values() for warning in own.warnings),
            *placed.warnings,
            *finding.cautions(summary, request),
            *part.warnings,
            *noise,
        ],
        tables=part.tables,
        _attachments=dict(attachments),
    )
