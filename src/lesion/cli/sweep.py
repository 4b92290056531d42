"""`lesion sweep`."""

from typing import Annotated, Any

import typer

from lesion.cli import common
from lesion.methods import options
from lesion.methods.sweep.request import read_request


@common.runs_model
def sweep(
    model: common.ModelName,
    task: common.Task = None,
    prompts: common.Prompts = None,
    units: Annotated[
        str, typer.Option(metavar="KIND", help="heads, mlps, neurons, features, residual or routes.")
    ] = "heads",
    ablation: Annotated[
        str | None,
        typer.Option(
            metavar="zero|mean|resample",
            help="What replaces a unit: zeros, its mean, or its value on the counterfactual. "
            "The default is resample if the prompts have counterfactuals, else zero.",
        ),
    ] = None,
    denoise: Annotated[
        bool, typer.Option("--denoise", help="Run the counterfactual, and restore each unit from the prompt.")
    ] = False,
    at: Annotated[
        list[str] | None,
        typer.Option(
            metavar="POSITIONS",
            help="Positions or spans to try one by one, such as -1,subject; or all (at once); or each. "
            "The default is each for the residual and for routes' queries, else all.",
        ),
    ] = None,
    keys: Annotated[
        list[str] | None,
        typer.Option(metavar="POSITIONS", help="Likewise, the keys of routes. The default is each."),
    ] = None,
    site: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="For the residual: resid_pre (the default), resid_mid, resid_post, attn_out or mlp_out. "
            "For features: the dictionary's, such as 6.resid_pre, if its file does not say.",
        ),
    ] = None,
    dictionary: common.DictionaryPath = None,
    layers: common.Layers = None,
    to: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RECEIVERS", help="Patch only the path to logits, or to heads, such as L9H9.q,L9H6.q."
        ),
    ] = None,
    freeze_mlps: Annotated[
        bool, typer.Option("--freeze-mlps", help="Keep that path out of the MLPs too.")
    ] = False,
    attribution: Annotated[
        bool,
        typer.Option("--attribution", help="Edit nothing, and split the metric into what each part wrote."),
    ] = False,
    exact: Annotated[
        bool,
        typer.Option(
            "--exact",
            help="Measure every neuron, feature or route, instead of screening and verifying the leaders.",
        ),
    ] = False,
    columns: common.Columns = None,
    join: common.Join = "auto",
    metric: common.MetricName = None,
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
    """Ablate or patch one unit at a time, and map what each does to the metric."""
    from lesion.data import sources

    lists = {"at": at, "keys": keys, "layers": layers, "to": to}
    asked: dict[str, Any] = {name: ",".join(given) if given else None for name, given in lists.items()}
    asked |= {"units": units, "ablation": ablation, "denoise": denoise, "site": site}
    asked |= {"freeze_mlps": freeze_mlps, "attribution": attribution, "exact": exact}
    # Whatever can be checked without the model is checked before it is downloaded.
    sources.check_choice(prompts, task)
    options.check_shared(seed=seed, metric=metric)
    read_request(**asked, dictionary=dictionary)
    source = common.read_prompts(prompts, columns, join)
    common.check_out(out, overwrite, model, ["scores", "screen", "prompts"])
    asked["dictionary"] = None if dictionary is None else common.open_dictionary(dictionary, site, out)
    loaded = common.load_model(model, device, dtype, trust_remote_code)

    from lesion.methods.sweep import run

    result = run.sweep(
        loaded,
        source,
        task=task,
        metric=metric,
        chat=chat,
        bos=bos,
        keep_text=not no_text,
        seed=seed,
        **asked,
    )
    common.deliver(result, out, overwrite=overwrite, as_json=json)
