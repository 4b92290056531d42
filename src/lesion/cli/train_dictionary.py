"""`lesion train-dictionary`."""

from typing import Annotated, Any

import typer

from lesion.cli import common
from lesion.methods.common import privacy
from lesion.methods.training.request import TABLES, check_request
from lesion.sites import parse_site


@common.runs_model
def train_dictionary(
    model: common.ModelName,
    site: Annotated[
        str | None,
        typer.Option(
            "--site",
            metavar="SITE",
            help="For an SAE its activation, such as 6.resid_pre. For a transcoder its input, such as "
            "6.mlp_in.",
        ),
    ] = None,
    text: common.Text = None,
    activation: Annotated[str | None, typer.Option(metavar="topk|relu", help="By default topk.")] = None,
    features: Annotated[
        int | None, typer.Option(metavar="N", help="How many. By default four times the site's width.")
    ] = None,
    k: Annotated[
        int | None,
        typer.Option(
            "--k", metavar="N", help="Features that fire on a token, by default 32. For relu, their mean."
        ),
    ] = None,
    tokens: Annotated[int, typer.Option(metavar="N", help="Different tokens to train on.")] = 200_000,
    epochs: Annotated[int, typer.Option(metavar="N", help="How often each of them is seen.")] = 4,
    learning_rate: Annotated[
        float, typer.Option(metavar="SHARE", help="The peak step, as a share of the size of each weight.")
    ] = 0.2,
    tilt: Annotated[
        float, typer.Option(metavar="T", help="Above 0, badly reconstructed tokens count for more (TERM).")
    ] = 0.0,
    invariance: Annotated[
        float,
        typer.Option(metavar="WEIGHT", help="Above 0, favour codes that the next layer moves linearly."),
    ] = 0.0,
    init: Annotated[str | None, typer.Option(metavar="PATH", help="Fine-tune this dictionary.")] = None,
    boost: Annotated[
        str | None, typer.Option(metavar="PATH", help="Learn to predict this dictionary's error (SAEBoost).")
    ] = None,
    text_column: common.TextColumn = None,
    group_by: common.GroupBy = None,
    length: common.Length = 128,
    eval_windows: Annotated[int, typer.Option(metavar="N", help="Windows to hold out and measure on.")] = 16,
    no_text: common.NoText = False,
    out: common.Out = None,
    overwrite: common.Overwrite = False,
    seed: common.Seed = 0,
    device: common.Device = "cpu",
    dtype: common.Dtype = "float32",
    trust_remote_code: common.TrustRemoteCode = False,
    json: common.Json = False,
) -> None:
    """Train an SAE or a transcoder. If it is cut short, the same command goes on."""
    from lesion.data.corpus.corpus import read_texts

    asked: dict[str, Any] = {"site": site, "activation": activation, "features": features, "k": k}
    asked |= {"tokens": tokens, "epochs": epochs, "learning_rate": learning_rate, "tilt": tilt}
    asked |= {"invariance": invariance, "length": length, "eval_windows": eval_windows, "seed": seed}
    check_request(**asked, init=init, boost=boost)
    corpus = read_texts(text, None, text_column, group_by).get("text")
    common.check_out(out, overwrite, model, TABLES, ["dictionary"])
    for role, path in (("init", init), ("boost", boost)):
        asked[role] = None if path is None else common.open_dictionary(path, site, out)
    if no_text and corpus:
        earlier = asked["init"] or asked["boost"]
        privacy.check_site(earlier.site if earlier else parse_site(site))
    loaded = common.load_model(model, device, dtype, trust_remote_code)

    from lesion.methods.training import run

    result = run.train_dictionary(
        loaded, corpus, **asked, text_column=text_column, group_by=group_by, keep_text=not no_text
    )
    common.deliver(result, out, overwrite=overwrite, as_json=json)
