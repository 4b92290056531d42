"""`lesion backups`."""

from typing import Annotated, Any, cast

import typer

from lesion.cli import common
from lesion.methods.backups.request import read_request, table_names
from lesion.methods.common import old as options


@common.runs_model
def backups(
    model: common.ModelName,
    task: common.Task = None,
    prompts: common.Prompts = None,
    primary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="UNITS",
            help="What to remove, such as L9H9,L9MLP,L8N838, or the folder of a retrieval result. "
            "By default, up to three are proposed.",
        ),
    ] = None,
    units: Annotated[
        str, typer.Option(metavar="heads|mlps|neurons|features", help="The kind of candidate.")
    ] = "heads",
    dictionary: common.DictionaryPath = None,
    site: common.DictionarySite = None,
    ablation: common.Ablation = "zero",
    exact: Annotated[
        bool,
        typer.Option("--exact", help="Measure every unit, instead of screening and verifying the leaders."),
    ] = False,
    holdout: common.Holdout = 0.25,
    min_gain: Annotated[
        float,
        typer.Option(metavar="FACTOR", help="A backup's gain must exceed the typical unit's by this much."),
    ] = 1.25,
    positions: Annotated[
        str,
        typer.Option(
            metavar="last|earlier|all", help="Where energies are read. earlier is all but the last."
        ),
    ] = "last",
    top_logits: Annotated[
        int | None, typer.Option(metavar="N", help="Read energies over only the N likeliest tokens.")
    ] = None,
    compare: Annotated[bool, typer.Option("--compare", help="Also rank by the paper's baselines.")] = False,
    known: Annotated[
        list[str] | None,
        typer.Option(metavar="UNITS", help="Known backups, to score each ranking on. Implies --compare."),
    ] = None,
    synergy: Annotated[
        list[str] | None,
        typer.Option(metavar="UNITS|found", help="Measure each pair of these, or of primaries and backups."),
    ] = None,
    until_gone: Annotated[
        bool,
        typer.Option(
            "--until-gone", help="Search again without all that was found, until the behaviour ends."
        ),
    ] = False,
    text: common.Text = None,
    text_column: common.TextColumn = None,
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
    """Find the heads, MLPs, neurons or features that take over when the primaries are removed."""
    from lesion.data.corpus import corpus
    from lesion.data.prompts import sources
    from lesion.methods.retrieval.onward import from_retrieval

    # Whatever can be checked without the model is checked before it is downloaded.
    folder = primary[0] if primary and len(primary) == 1 else None
    handed = from_retrieval(folder, wants_prompts=prompts is None and task is None)
    if not (handed and handed.prompts):
        sources.check_choice(prompts, task)
    options.check_shared(ablation=ablation, holdout=holdout, seed=seed, metric=metric)
    options.check_min_gain(min_gain)
    lists = {"primary": handed.heads if handed else primary, "known": known, "synergy": synergy}
    asked: dict[str, Any] = {name: ",".join(given) if given else None for name, given in lists.items()}
    asked |= {"units": units, "positions": positions, "top_logits": top_logits, "site": site}
    read_request(**asked, dictionary=dictionary)
    asked |= {"primary": folder} if handed else {}
    source = common.read_prompts(prompts, columns, join)
    ordinary = corpus.read_texts(text, None, text_column, None).get("text")
    common.check_out(out, overwrite, model, table_names(bool(compare or known), bool(synergy), until_gone))
    asked["dictionary"] = None if dictionary is None else common.open_dictionary(dictionary, site, out)
    loaded = common.load_model(model, device, dtype, trust_remote_code)

    from lesion.methods.backups.run import find_backups

    result = find_backups(
        loaded,
        source,
        task=task,
        **asked,
        ablation=cast(Any, ablation),
        exact=exact,
        holdout=holdout,
        min_gain=min_gain,
        compare=compare,
        until_gone=until_gone,
        text=ordinary,
        text_column=text_column,
        metric=metric,
        chat=chat,
        bos=bos,
        keep_text=not no_text,
        seed=seed,
    )
    common.deliver(result, out, overwrite=overwrite, as_json=json)
