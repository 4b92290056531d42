"""The entry point: write the prompts, rank the heads, ablate them, and put them to use."""

import numpy as np
import pandas as pd

from lesion.engine.forward.runner import Runner, running
from lesion.engine.measure import attribution
from lesion.engine.model.model import Model
from lesion.errors import LesionError, quote
from lesion.methods.common import rounding
from lesion.methods.common.entry import entry_point
from lesion.methods.common.part import PartialResult
from lesion.methods.common.text import encoder_of
from lesion.methods.retrieval import cache, finding
from lesion.methods.retrieval.inputs import RetrievalPrompts
from lesion.methods.retrieval.options import RetrievalOptions
from lesion.methods.retrieval.ranking import OURS, Rankings
from lesion.methods.retrieval.scoring import score_replies
from lesion.methods.retrieval.validation import validate
from lesion.progress import SILENT
from lesion.results.result import Result

_NOT_RUN = ("k", "accuracy_held_out", "accuracy_ablated", "specific", "kept", "questions", "cache", "rescue")
_NO_SCORES = {"unit": "str", "rank": "int64", "score": "float64", "low": "float64", "high": "float64"}


@entry_point(RetrievalOptions)
def find_retrieval_heads(model: Model, options: RetrievalOptions) -> Result:
    """Find the heads that write an answer from a fact hidden in the context.

    A head is scored by what it writes to the answer's logit from the needle's tokens, beyond what it
    writes from as many other tokens. Only the direct path to the logits counts, so heads that pass the
    fact on to later ones are missed. The top heads are then ablated on other needles.
    """
    sizes = _check_model(model, options)
    encoder = encoder_of(model, bos=options.bos, chat=options.chat)
    prompts = RetrievalPrompts(encoder, options)
    with running(model) as runner:
        noise = rounding.on_prompts(runner, prompts.detecting.questions.examples)
        part, rankings = _detect(runner, prompts, options)
        if rankings and prompts.held:
            part |= validate(runner, prompts, rankings, sizes, part, options)
    heads = rankings.top(OURS, part.summary["k"] or sizes[0]) if rankings else []
    given = PartialResult.of_text({name: source for name, source in options.sources.items() if source})
    capped = f"The model has {len(model.heads)} heads, so at most {sizes[-1]} were ablated."
    part = given | PartialResult(warnings=[capped] * (sizes != options.top) + prompts.warnings) | part
    part |= PartialResult({"heads": list(map(str, heads))}, warnings=noise)
    return part.finish(options, model.describe(), finding.describe(part.summary, part.tables["scores"]))


def _check_model(model: Model, options: RetrievalOptions) -> list[int]:
    """Gives the numbers of heads to ablate. Random sets need as many others."""
    name, most = quote(model.name, 200), len(model.heads) // 2
    if model.anatomy.remixed:
        raise LesionError(
            f"The heads of {name} cannot be scored: its unembedding reads a projection of the stream."
        )
    if options.score == "direct" and (obstacle := attribution.obstacle(model)):
        raise LesionError(f"{name} has no exact direct path, because {obstacle}. Use --score bare.")
    if obstacle := next(filter(None, map(model.anatomy.obstacle, model.points(options.ablated))), None):
        raise LesionError(
            f"The queries of {name} cannot be ablated, because {obstacle}. Use --ablation output."
        )
    if options.cache:
        cache.check_groups(model)
    if not most:
        raise LesionError(f"{name} has only one head, so there is nothing to rank.")
    return sorted({min(k, most) for k in options.top})


def _detect(
    runner: Runner, prompts: RetrievalPrompts, options: RetrievalOptions
) -> tuple[PartialResult, Rankings | None]:
    """Ask the questions, and score every head on the right replies. None if they give nothing to rank."""
    trials = prompts.detecting
    questions, at, bare = trials.questions, options.progress.at, options.score == "bare"
    replies = questions.ask(runner, at("Asking the questions"))
    without = trials.without_needle.ask(runner, at("Asking without the needles")).accuracy.value
    n_passed, accuracy = int(replies.right.sum()), replies.accuracy.value
    obstacle = finding.obstacle(n_passed, accuracy, without)
    summary = {"verdict": obstacle or "not_validated", "heads": [], "accuracy": accuracy}
    summary |= {"accuracy_no_needle": without, "n_passed": n_passed}
    summary |= {"n_trials": len(trials.trials), "n_held_out": 0} | dict.fromkeys(_NOT_RUN)
    summary |= {"n_needles": len(set(questions.needles)), "n_needles_held_out": 0}
    tables = {
        "scores": pd.DataFrame(columns=list(_NO_SCORES)).astype(_NO_SCORES),
        "trials": trials.table(replies, held_out=False, keep_text=options.keep_text),
    }
    if obstacle:
        return PartialResult(summary, tables), None

    scores, literal = score_replies(runner, questions, replies, bare, at("Scoring every head")), None
    if twins := prompts.literal:
        answered = twins.ask(runner, at("Scoring literal needles"))
        literal = score_replies(runner, twins, answered, bare, SILENT)
    rankings = Rankings(runner.model, scores, literal, options.seed)
    tables |= rankings.tables(questions)
    tables |= {"tokens": rankings.token_table(questions)} if options.keep_text else {}
    blind = (
        "Token matching gives every head zero, as it does when answers are not in their needles. "
        "It was left out of the ablations."
    )
    arrays = {"score": scores.locos, "attention": scores.attention, "rows": np.array(scores.trials)}
    part = PartialResult(summary, tables, [blind] * ("token_matching" not in rankings.means), arrays)
    return part | cache.export(rankings), rankings
