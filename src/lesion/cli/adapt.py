"""`lesion adapt`."""

from typing import Annotated, Any

import typer

from lesion.cli import common
from lesion.methods.adaptation.request import TABLES, read_request
from lesion.methods.common import privacy


@common.runs_model
def adapt(
    model: common.ModelName,
    dictionary: Annotated[
        str,
        typer.Option(
            metavar="PATH", help="An SAE or transcoder: a folder, or OWNER/REPOSITORY/SUBFOLDER on the hub."
        ),
    ],
    text: Annotated[
        str, typer.Option(metavar="PATH", help="Text of the new domain: a file, a folder or a table.")
    ],
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="Text like the dictionary's training text. By default the model's own."
        ),
    ] = None,
    site: common.DictionarySite = None,
    diagnose_only: Annotated[
        bool, typer.Option("--diagnose-only", help="Measure the loss of fidelity, and fit nothing.")
    ] = False,
    method: Annotated[
        str, typer.Option(metavar="auto|gae|ridge|bias", help="What to save. auto chooses on held-out text.")
    ] = "auto",
    rank: Annotated[
        int | None,
        typer.Option(metavar="N", help="Of the subspaces. By default 64 for the gap, and chosen for GAE."),
    ] = None,
    penalty: Annotated[
        float | None,
        typer.Option(metavar="X", help="The pull towards the old directions. By default chosen."),
    ] = None,
    geometry_penalty: Annotated[
        float | None,
        typer.Option(
            metavar="X", help="GAE's pull towards the active subspace. By default half of --penalty."
        ),
    ] = None,
    tokens: Annotated[int, typer.Option(metavar="N", help="Tokens to fit on. The paper uses 2,048.")] = 8192,
    text_column: common.TextColumn = None,
    group_by: common.GroupBy = None,
    length: common.Length = 128,
    eval_windows: Annotated[int, typer.Option(metavar="N", help="Windows for the final figures.")] = 32,
    no_text: common.NoText = False,
    out: common.Out = None,
    overwrite: common.Overwrite = False,
    seed: common.Seed = 0,
    device: common.Device = "cpu",
    dtype: common.Dtype = "float32",
    trust_remote_code: common.TrustRemoteCode = False,
    json: common.Json = False,
) -> None:
    """Test whether an SAE or a transcoder holds on new text, and refit its decoder there."""
    from lesion.data.corpus.corpus import read_pair

    asked: dict[str, Any] = {
        "method": method,
        "rank": rank,
        "penalty": penalty,
        "geometry_penalty": geometry_penalty,
    }
    asked |= {"tokens": tokens, "diagnose_only": diagnose_only, "length": length}
    asked |= {"eval_windows": eval_windows, "seed": seed}
    read_request(**asked)
    corpus, ordinary = read_pair(text, reference, text_column, group_by)
    common.check_out(out, overwrite, model, TABLES, [] if diagnose_only else ["dictionary"])
    opened = common.open_dictionary(dictionary, site, out)
    if no_text and not diagnose_only:
        privacy.check_site(opened.site)
    loaded = common.load_model(model, device, dtype, trust_remote_code)

    from lesion.methods.adaptation.run import adapt_dictionary

    asked |= {"text_column": text_column, "group_by": group_by, "keep_text": not no_text}
    result = adapt_dictionary(loaded, opened, corpus, reference=ordinary, **asked)
    common.deliver(result, out, overwrite=overwrite, as_json=json)
