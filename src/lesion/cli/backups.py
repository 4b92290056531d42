"""`lesion backups`."""

from typing import Annotated, Any, cast

import typer

from lesion.cli import common
from lesion.methods import options
from lesion.units import parse_heads


def backups(
    model: common.ModelName,
    task: common.Task = None,
    prompts: common.Prompts = None,
    primary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="HEADS",
            help="The heads to remove, such as L9H9,L9H6,L10H0. By default, up to three are proposed.",
        ),
    ] = None,
    ablation: common.Ablation = "zero",
    exact: Annotated[
        bool,
        typer.Option("--exact", help="Measure every head, instead of screening and verifying the leaders."),
    ] = False,
    holdout: common.Holdout = 0.25,
    min_gain: Annotated[
        float,
        typer.Option(metavar="FACTOR", help="A backup's gain must exceed the typical head's by this much."),
    ] = 1.25,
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
    """Find the heads that take over when the primary heads are removed."""
    from lesion.data import sources

    # Whatever can be checked without the model is checked before it is downloaded.
    sources.check_choice(prompts, task)
    options.check_shared(ablation=ablation, holdout=holdout, seed=seed, metric=metric)
    options.check_min_gain(min_gain)
    heads = [str(head) for head in parse_heads(",".join(primary))] if primary else None
    source = None if prompts is None else sources.read_prompts(prompts)
    common.check_out(out, overwrite, ["scores", "knockout", "controls", "proposal", "screen", "prompts"])
    loaded = common.load_model(model, device, dtype, trust_remote_code)

    from lesion.methods.backups import find_backups

    result = find_backups(
        loaded,
        source,
        task=task,
        primary=heads,
        ablation=cast(Any, ablation),
        exact=exact,
        holdout=holdout,
        min_gain=min_gain,
        metric=metric,
        chat=chat,
        bos=bos,
        keep_text=not no_text,
        seed=seed,
    )
    common.deliver(result, out, overwrite=overwrite, as_json=json)
