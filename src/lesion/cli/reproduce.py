"""`lesion reproduce`."""

from typing import TYPE_CHECKING, Annotated

import typer

from lesion.cli import common
from lesion.engine.jobs import job
from lesion.errors import LesionError
from lesion.methods.common import old as options
from lesion.papers import PAPERS

if TYPE_CHECKING:
    from lesion.engine.model.model import Model


@common.runs_model
def reproduce(
    name: Annotated[str, typer.Argument(metavar="NAME", help=f"What to reproduce: {', '.join(PAPERS)}.")],
    full: Annotated[
        bool, typer.Option("--full", help="Use more data and the larger models. It takes hours on a CPU.")
    ] = False,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Run what applies on this model instead of the paper's."),
    ] = None,
    text: common.Text = None,
    eval_text: common.EvalText = None,
    shift: Annotated[
        str | None, typer.Option(metavar="PATH", help="For dictionaries: one more kind of shifted text.")
    ] = None,
    text_column: common.TextColumn = None,
    data: Annotated[
        str | None, typer.Option(metavar="DIR", help="For retrieval: a folder with the paper's benchmarks.")
    ] = None,
    train: Annotated[
        bool, typer.Option("--train", help="For digits: train the small model anew, under runs/. It resumes.")
    ] = False,
    out: common.Out = None,
    overwrite: common.Overwrite = False,
    seed: common.Seed = 0,
    device: common.Device = "cpu",
    dtype: common.Dtype = "float32",
    trust_remote_code: common.TrustRemoteCode = False,
    json: common.Json = False,
) -> None:
    """Run a paper's protocol, and judge each of its claims by one rule."""
    from lesion.data.corpus.corpus import read_texts

    options.check_choice("reproduction", name, PAPERS)
    options.check_shared(seed=seed)
    reads_text = name in ("pruning", "dictionaries", "spectrum")
    if not reads_text and (text, eval_text, text_column) != (None, None, None):
        raise LesionError(
            f"The {name} protocol uses no text. Leave out --text, --eval-text and --text-column."
        )
    if data is not None and name != "retrieval":
        raise LesionError(f"The {name} protocol uses no --data. Leave it out.")
    if train and name != "digits":
        raise LesionError(f"The {name} protocol trains nothing. Leave out --train.")
    if shift is not None and name != "dictionaries":
        raise LesionError(f"The {name} protocol uses no --shift. Leave it out.")
    corpora = read_texts(text, eval_text, text_column, None) if text or eval_text or not shift else {}
    corpora |= {} if shift is None else {"shift": read_texts(shift, None, text_column, None)["text"]}
    common.check_out(out, overwrite, model, ["claims", "checks", "measurements"])

    if train or name in ("dictionaries", "spectrum"):  # These mostly train, which is not shared.
        job.go_alone()

    from lesion.engine.loading.placement import check_device
    from lesion.papers.protocol import Run
    from lesion.papers.run import reproduce

    def load(which: str) -> "Model":
        return common.load_model(which, device, dtype, trust_remote_code)

    result = reproduce(
        name, Run(load, model, full, seed, corpora, text_column, data, train, str(check_device(device)))
    )
    common.deliver(result, out, overwrite=overwrite, as_json=json)
