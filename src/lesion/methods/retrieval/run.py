"""The entry point: read the inputs, run the stages, and gather the result."""

from collections.abc import Iterable
from functools import partial
from typing import Literal

import numpy as np

from lesion.data.corpus.corpus import Corpus, TextLike, read_text
from lesion.data.needles.reading import NeedleSet, TableLike, read_needles
from lesion.data.tokens.encoder import Encoder
from lesion.engine.forward.runner import running
from lesion.engine.loading.loading import refreshed
from lesion.engine.measure import attribution
from lesion.engine.model.model import Model
from lesion.errors import LesionError, quote
from lesion.methods.common import old as options
from lesion.methods.common import rounding
from lesion.methods.retrieval import finding
from lesion.methods.retrieval.cache import export, write_files
from lesion.methods.retrieval.materials import Materials
from lesion.methods.retrieval.request import check_uses, read_request
from lesion.methods.retrieval.study import RetrievalStudy
from lesion.progress import Progress
from lesion.results.provenance import provenance
from lesion.results.result import Result
from lesion.units import Kind


def find_retrieval_heads(
    model: Model,
    needles: TableLike | NeedleSet | None = None,
    *,
    literal: bool = False,
    haystack: TextLike | Corpus | None = None,
    length: int | str | Iterable[int] = 128,
    depths: float | str | Iterable[float] = (0.1, 0.3, 0.5, 0.7, 0.9),
    trials: int = 64,
    holdout: float = 0.5,
    score: Literal["direct", "bare"] = "direct",
    ablation: Literal["query", "output"] = "query",
    top: int | str | Iterable[int] = (5, 10, 20),
    max_new_tokens: int | None = None,
    questions: TableLike | NeedleSet | None = None,
    cache: bool = False,
    rescue: bool = False,
    chat: bool = False,
    bos: bool = False,
    keep_text: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """Find the heads that write an answer from a fact hidden in the context.

    A head is scored by what it writes to the answer's logit from the needle's tokens, beyond what it
    writes from as many other tokens. Only the direct path to the logits counts, so heads that pass the
    fact on to later ones are missed. The top heads are then ablated on other needles.

    Args:
        model: From `lesion.load` or `lesion.wrap`.
        needles: A file, a DataFrame or records with `needle`, `question`, `answer` and optionally
            `prefix`, the start of the reply; or a NoLiMa file. By default, built-in non-literal ones.
        literal: Ask the built-in questions whose answers stand in their needles.
        haystack: The text to hide needles in. By default, built-in sentences.
        length: The most tokens in a prompt. Trials take turns with several.
        depths: Where in the haystack the needle goes, from 0 to 1.
        trials: How many in all.
        holdout: The share of needles and trials kept for the ablations. 0 skips them.
        score: `direct` is exact and in logits. `bare` leaves out every norm, as the paper does.
        ablation: What is replaced by its mean: a head's query, before any norm and rotation, or its output.
        top: The numbers of heads to ablate.
        max_new_tokens: A reply's length. By default the answer's and 2, or 20 with no prefix.
        questions: Rows of `context`, `question` and `answer` on which to run the same ablations.
        cache: Measure accuracy with the KV cache kept whole for only the top groups.
        rescue: Compare failed with passed trials, and amplify the top heads.
        chat: Write the prompts in the tokenizer's chat template.
        bos: Start each prompt with a BOS token, if the tokenizer does not.
        keep_text: False keeps all text and tokens out of the result.
        seed: Fixes the split, the filler and every random draw.
        progress: Report progress on stderr.

    Raises:
        LesionError: For bad input, with its cause.
    """
    model = refreshed(model)
    options.check_shared(seed=seed)
    request = read_request(
        length=length,
        depths=depths,
        top=top,
        trials=trials,
        holdout=holdout,
        score=score,
        ablation=ablation,
        max_new_tokens=max_new_tokens,
    )
    kind = Kind.Q_RAW if ablation == "query" else Kind.HEADS
    sizes = _check_model(model, kind, score, request.top)
    given = None if needles is None else read_needles(needles)
    check_uses(request, literal=literal, needles=given, questions=questions, cache=cache, rescue=rescue)
    filler = None if haystack is None else read_text(haystack)
    asked = None if questions is None else read_needles(questions, "context")
    sources: dict[str, NeedleSet | Corpus | None] = {"needles": given, "haystack": filler, "questions": asked}

    encoder = Encoder(model.tokenizer, bool(bos), model.max_tokens, model.anatomy.vocabulary, bool(chat))
    seed = int(seed)
    materials = Materials(encoder, max_new_tokens, seed)
    detecting, held = materials.sides(given, filler, request, holdout, bool(literal))
    controls, own = materials.controls() if held else {}, materials.questions(asked) if asked else None

    with running(model) as runner:
        study = RetrievalStudy(
            runner, detecting, kind, sizes, score == "bare", bool(keep_text), seed, Progress(shown=progress)
        )
        noise = rounding.on_prompts(runner, detecting.quiz.examples)
        rankings, masks = study.detect(), None
        if rankings and held:
            marks = study.validate(rankings, held, controls, own)
            masks = study.compress(rankings, held) if cache else None
            if rescue:
                study.rescue(rankings, held, marks)

    part = study.part
    warnings = [warning for source in sources.values() if source for warning in source.warnings]
    if sizes != request.top:
        warnings.append(f"The model has {len(model.heads)} heads, so at most {sizes[-1]} were ablated.")
    arrays = {}
    if rankings:
        scores = rankings.scores
        arrays = {"score": scores.locos, "attention": scores.attention, "rows": np.array(scores.trials)}
    return Result(
        kind="retrieval",
        summary={"finding": finding.describe(part.summary, part.tables["scores"])} | part.summary,
        settings={role: source and source.path for role, source in sources.items()}
        | {
            "literal": bool(literal),
            "length": request.lengths,
            "depths": request.depths,
            "trials": int(trials),
            "holdout": float(holdout),
            "score": score,
            "ablation": ablation,
            "top": request.top,
            "max_new_tokens": max_new_tokens and int(max_new_tokens),
            "cache": bool(cache),
            "rescue": bool(rescue),
            "chat": bool(chat),
            "bos": bool(bos),
            "keep_text": bool(keep_text),
            "seed": seed,
        },
        provenance=provenance(model.describe(), {role: s.digest for role, s in sources.items() if s}, seed),
        warnings=list(dict.fromkeys([*warnings, *materials.warnings, *part.warnings, *noise])),
        tables=part.tables,
        arrays=arrays,
        _attachments={"export": partial(write_files, export(rankings, masks))} if rankings else {},
    )


def _check_model(model: Model, kind: Kind, score: str, top: list[int]) -> list[int]:
    """Gives the numbers of heads to ablate. Random sets need as many others."""
    name, most = quote(model.name, 200), len(model.heads) // 2
    if score == "direct" and (obstacle := attribution.obstacle(model)):
        raise LesionError(f"{name} has no exact direct path, because {obstacle}. Use --score bare.")
    if obstacle := next(filter(None, map(model.anatomy.obstacle, model.points(kind))), None):
        raise LesionError(
            f"The queries of {name} cannot be ablated, because {obstacle}. Use --ablation output."
        )
    if not most:
        raise LesionError(f"{name} has only one head, so there is nothing to rank.")
    return sorted({min(k, most) for k in top})
