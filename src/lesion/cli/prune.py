"""`lesion prune`."""

from typing import Annotated, Any, cast

import typer

from lesion.cli import common
from lesion.methods import options


@common.runs_model
def prune(
    model: common.ModelName,
    text: common.Text = None,
    sparsity: Annotated[float, typer.Option(metavar="FRACTION", help="Share of all heads to remove.")] = 0.5,
    compensation: Annotated[
        str,
        typer.Option(
            metavar="refit|mean|none",
            help="What stands in for a removed head: a fit from its neighbours, its mean, or zeros.",
        ),
    ] = "refit",
    no_baselines: Annotated[
        bool,
        typer.Option("--no-baselines", help="Skip the baselines and the run with no compensation."),
    ] = False,
    eval_text: common.EvalText = None,
    text_column: common.TextColumn = None,
    group_by: common.GroupBy = None,
    length: common.Length = 128,
    windows: Annotated[int, typer.Option(metavar="N", help="Windows to calibrate on.")] = 64,
    eval_windows: Annotated[int, typer.Option(metavar="N", help="Windows to measure perplexity on.")] = 32,
    no_text: common.NoText = False,
    out: common.Out = None,
    overwrite: common.Overwrite = False,
    seed: common.Seed = 0,
    device: common.Device = "cpu",
    dtype: common.Dtype = "float32",
    trust_remote_code: common.TrustRemoteCode = False,
    json: common.Json = False,
) -> None:
    """Remove the heads that matter least, and save the model that is left."""
    from lesion.data.corpus import read_texts

    options.check_shared(seed=seed)
    options.check_pruning(sparsity, compensation, length, windows, eval_windows)
    corpora = read_texts(text, eval_text, text_column, group_by)
    common.check_out(out, overwrite, model, ["curve", "removed", "text"], ["model"])
    loaded = common.load_model(model, device, dtype, trust_remote_code)

    from lesion.methods.pruning.run import prune

    result = prune(
        loaded,
        corpora.get("text"),
        sparsity=sparsity,
        compensation=cast(Any, compensation),
        baselines=not no_baselines,
        eval_text=corpora.get("eval_text"),
        text_column=text_column,
        group_by=group_by,
        length=length,
        windows=windows,
        eval_windows=eval_windows,
        keep_text=not no_text,
        seed=seed,
    )
    common.deliver(result, out, overwrite=overwrite, as_json=json)
