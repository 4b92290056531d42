"""`lesion retrieval`."""

from typing import Annotated, Any

import typer

from lesion.cli import common
from lesion.methods.common import old as options
from lesion.methods.retrieval.request import TABLES, check_uses, read_request


@common.runs_model
def retrieval(
    model: common.ModelName,
    needles: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="A table with needle, question, answer and optionally prefix, or a NoLiMa file.",
        ),
    ] = None,
    literal: Annotated[
        bool, typer.Option("--literal", help="Ask the built-in questions whose answers are in the needle.")
    ] = False,
    haystack: Annotated[str | None, typer.Option(metavar="PATH", help="The text to hide needles in.")] = None,
    length: Annotated[str, typer.Option(metavar="N,N", help="The most tokens in a prompt.")] = "128",
    depths: Annotated[
        str, typer.Option(metavar="X,X", help="Where in the haystack the needle goes, from 0 to 1.")
    ] = "0.1,0.3,0.5,0.7,0.9",
    trials: Annotated[int, typer.Option(metavar="N", help="How many trials, held-out ones included.")] = 64,
    holdout: common.Holdout = 0.5,
    score: Annotated[
        str, typer.Option(metavar="direct|bare", help="The exact direct path, or the paper's with no norms.")
    ] = "direct",
    ablation: Annotated[
        str, typer.Option(metavar="query|output", help="What of a head is replaced by its mean.")
    ] = "query",
    top: Annotated[str, typer.Option(metavar="K,K", help="The numbers of heads to ablate.")] = "5,10,20",
    max_new_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="A reply's length. By default it follows the answer's.")
    ] = None,
    questions: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A table of context, question and answer to ablate on as well."),
    ] = None,
    cache: Annotated[
        bool, typer.Option("--cache", help="Test keeping the KV cache whole for only the top groups.")
    ] = False,
    rescue: Annotated[
        bool, typer.Option("--rescue", help="Compare failed with passed trials, and amplify the top heads.")
    ] = False,
    chat: common.Chat = False,
    bos: common.Bos = False,
    no_text: common.NoText = False,
    out: common.Out = None,
    overwrite: common.Overwrite = False,
    seed: common.Seed = 0,
    device: common.Device = "cpu",
    dtype: common.Dtype = "float32",
    trust_remote_code: common.TrustRemoteCode = False,
    json: common.Json = False,
) -> None:
    """Find the heads that write an answer from a fact hidden in the context."""
    from lesion.data.corpus.corpus import read_text
    from lesion.data.needles.reading import read_needles

    options.check_shared(seed=seed)
    asked: dict[str, Any] = {"length": length, "depths": depths, "top": top, "trials": trials}
    asked |= {"holdout": holdout, "score": score, "ablation": ablation, "max_new_tokens": max_new_tokens}
    uses: dict[str, Any] = {
        "needles": None if needles is None else read_needles(needles),
        "questions": None if questions is None else read_needles(questions, "context"),
    }
    uses |= {"literal": literal, "cache": cache, "rescue": rescue}
    check_uses(read_request(**asked), **uses)
    filler = None if haystack is None else read_text(haystack)
    common.check_out(out, overwrite, model, TABLES, ["export"])
    loaded = common.load_model(model, device, dtype, trust_remote_code)

    from lesion.methods.retrieval.run import find_retrieval_heads

    result = find_retrieval_heads(
        loaded, haystack=filler, chat=chat, bos=bos, keep_text=not no_text, seed=seed, **asked, **uses
    )
    common.deliver(result, out, overwrite=overwrite, as_json=json)
