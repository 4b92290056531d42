"""`lesion probe`."""

from typing import Annotated, Any

import typer

from lesion.cli import common
from lesion.methods.common import old as options


@common.runs_model
def probe(
    model: common.ModelName,
    target: Annotated[str, typer.Option(metavar="COLUMN", help="The column of labels to probe for.")],
    task: common.Task = None,
    prompts: common.Prompts = None,
    kind: common.TargetKind = "auto",
    at: Annotated[
        list[str] | None,
        typer.Option(
            metavar="POSITIONS",
            help="Positions or spans, such as -1,subject; or each. By default every span and the last token.",
        ),
    ] = None,
    layers: common.Layers = None,
    group_by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Keep rows that agree in this column in one fold.")
    ] = None,
    holdout: common.Holdout = 0.3,
    margin: Annotated[
        float, typer.Option(metavar="SHARE", help="An effect under this share of the whole site's is none.")
    ] = 0.1,
    all_sites: Annotated[
        bool, typer.Option("--all-sites", help="Test the use at every site where a probe works.")
    ] = False,
    no_untrained: Annotated[
        bool, typer.Option("--no-untrained", help="Skip the untrained control, which needs a second model.")
    ] = False,
    routes: Annotated[
        bool, typer.Option("--routes", help="Cut, patch and search the attention routes between positions.")
    ] = False,
    factors: Annotated[
        str | None,
        typer.Option(metavar="COLUMNS", help="Patch routes from donors that differ in just one of these."),
    ] = None,
    threshold: Annotated[
        float,
        typer.Option(metavar="SHARE", help="The accuracy that a cut must cost for its route to be kept."),
    ] = 0.02,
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
    """Test whether a labelled quantity is decodable, and whether the model uses it."""
    from lesion.data.prompts import sources
    from lesion.methods.probes.repeats import distinct
    from lesion.methods.probes.request import TABLES, read_request
    from lesion.methods.probes.variables import read_target

    asked: dict[str, Any] = {"at": at and ",".join(at), "layers": layers and ",".join(layers)}
    asked |= {"target": target, "kind": kind, "group_by": group_by, "holdout": holdout, "margin": margin}
    asked |= {"all_sites": all_sites, "routes": routes, "factors": factors, "threshold": threshold}
    sources.check_choice(prompts, task)
    options.check_shared(seed=seed, metric=metric)
    request = read_request(**asked)
    if source := common.read_prompts(prompts, columns, join):
        read_target(distinct(source.prompts, request.target).prompts, request.target, kind, [])
    common.check_out(out, overwrite, model, TABLES)
    loaded = common.load_model(model, device, dtype, trust_remote_code)

    from lesion.methods.probes import run

    asked |= {"untrained": not no_untrained, "metric": metric, "chat": chat, "bos": bos, "seed": seed}
    result = run.probe(loaded, source, task=task, keep_text=not no_text, **asked)
    common.deliver(result, out, overwrite=overwrite, as_json=json)
