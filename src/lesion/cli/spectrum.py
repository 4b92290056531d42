"""`lesion spectrum`."""

from typing import Annotated, Any

import typer

from lesion.cli import common
from lesion.methods.spectrum.request import TABLES, is_built_in, read_request


@common.runs_model
def spectrum(
    model: common.ModelName,
    text: common.Text = None,
    layers: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LIST",
            help="Such as 3,6,9. By default at 1/4, 1/2 and 3/4 of the depth, or all with --compare.",
        ),
    ] = None,
    compare: Annotated[
        str | None,
        typer.Option(metavar="OTHER", help="Another model: say in which layers its dynamics differ."),
    ] = None,
    dictionary: Annotated[
        str,
        typer.Option(
            metavar="spectral|random|PATH", help="The observables. A path is an SAE of the residual stream."
        ),
    ] = "spectral",
    site: common.DictionarySite = None,
    select: Annotated[
        str | None,
        typer.Option(
            metavar="variance|firing-rate", help="Which of an SAE's features to take. By default variance."
        ),
    ] = None,
    size: Annotated[int, typer.Option(metavar="N", help="How many observables, and so eigenvalues.")] = 128,
    control: Annotated[
        str,
        typer.Option(
            metavar="raw|residual",
            help="Hold the attention's write fixed, or only the part that the state does not predict.",
        ),
    ] = "raw",
    estimator: Annotated[
        str, typer.Option(metavar="NAME", help="least-squares, or median-of-means for heavy tails.")
    ] = "least-squares",
    text_column: common.TextColumn = None,
    length: common.Length = 128,
    windows: Annotated[
        int | None, typer.Option(metavar="N", help="Windows to fit. By default 512, or 256 without --text.")
    ] = None,
    no_text: common.NoText = False,
    out: common.Out = None,
    overwrite: common.Overwrite = False,
    seed: common.Seed = 0,
    device: common.Device = "cpu",
    dtype: common.Dtype = "float32",
    trust_remote_code: common.TrustRemoteCode = False,
    json: common.Json = False,
) -> None:
    """Fit the Koopman spectrum of some layers, with error bars, or compare two models' spectra."""
    from lesion.data.corpus.corpus import read_texts

    asked: dict[str, Any] = {"layers": layers and ",".join(layers), "size": size, "control": control}
    asked |= {"estimator": estimator, "length": length, "windows": windows, "seed": seed}
    asked |= {"dictionary": dictionary, "site": site, "select": select}
    read_request(**asked)
    corpus = read_texts(text, None, text_column, None).get("text")
    for name in (model, compare):
        common.check_out(out, overwrite, name, TABLES)
    if not is_built_in(dictionary):
        asked["dictionary"] = common.open_dictionary(dictionary, site, out)
    loaded = common.load_model(model, device, dtype, trust_remote_code)
    other = None if compare is None else common.load_model(compare, device, dtype, trust_remote_code)

    from lesion.methods.spectrum.run import fit_spectrum

    result = fit_spectrum(
        loaded,
        corpus,
        compare=other,
        text_column=text_column,
        keep_text=not no_text,
        **asked,
    )
    common.deliver(result, out, overwrite=overwrite, as_json=json)
