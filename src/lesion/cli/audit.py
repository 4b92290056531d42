"""`lesion audit`."""

import shutil
import sys
import textwrap
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from lesion.cli import common
from lesion.errors import printable
from lesion.methods.audit.request import MAX_UNITS, TABLES, read_request

if TYPE_CHECKING:
    from lesion.results.result import Result


@common.runs_model
def audit(
    model: common.ModelName,
    task: common.Task = None,
    prompts: common.Prompts = None,
    circuit: Annotated[
        list[str] | None,
        typer.Option(
            metavar="UNITS|PATH",
            help="The claim, such as L9H9,L8MLP,L7H3@end, or a file of units, or an earlier result. "
            "By default a circuit is proposed on part of the prompts, and audited on the rest.",
        ),
    ] = None,
    units: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KINDS", help="What to propose from: heads (the default), mlps, neurons, features."
        ),
    ] = None,
    max_units: Annotated[
        int | None, typer.Option(metavar="N", help=f"The largest circuit to propose. By default {MAX_UNITS}.")
    ] = None,
    ablation: Annotated[
        str | None,
        typer.Option(
            metavar="zero|mean|resample", help="By default resample with counterfactuals, else mean."
        ),
    ] = None,
    thresholds: Annotated[
        list[str] | None,
        typer.Option(metavar="CHECK=VALUE", help="Such as necessary=0.8,sufficient=0.9:1.1."),
    ] = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="CHECKS", help="Checks to leave out.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with status 1 if a check fails.")] = False,
    holdout: Annotated[
        float,
        typer.Option(
            metavar="FRACTION", help="Share of the prompts on which to measure what the rest suggest."
        ),
    ] = 0.5,
    group_by: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN", help="Groups of prompts to compare. By default a column named template."
        ),
    ] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Measure every unit, instead of screening with gradients.")
    ] = False,
    target: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Also test that this is represented and used.")
    ] = None,
    kind: common.TargetKind = "auto",
    needle: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN", help="Also test that the circuit retrieves from this text. By default needle."
        ),
    ] = None,
    dictionary: common.DictionaryPath = None,
    site: common.DictionarySite = None,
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
    """Test the claim that a circuit does a task: is it necessary, sufficient, complete and minimal?"""
    from lesion.data.corpus import corpus
    from lesion.data.prompts import sources
    from lesion.methods.audit.claim import read_claim

    # Whatever can be checked without the model is checked before it is downloaded.
    sources.check_choice(prompts, task)
    claim = None if circuit is None else read_claim(",".join(circuit))
    lists = {"units": units, "thresholds": thresholds, "skip": skip}
    asked: dict[str, Any] = {name: ",".join(given) if given else None for name, given in lists.items()}
    asked |= {"max_units": max_units, "ablation": ablation, "holdout": holdout, "metric": metric}
    asked |= {"seed": seed, "site": site}
    read_request(None if claim is None else list(claim.roles), **asked, dictionary=dictionary)
    source = common.read_prompts(prompts, columns, join)
    ordinary = corpus.read_texts(text, None, text_column, None).get("text")
    common.check_out(out, overwrite, model, TABLES)
    opened = None if dictionary is None else common.open_dictionary(dictionary, site, out)
    loaded = common.load_model(model, device, dtype, trust_remote_code)

    from lesion.methods.audit import run

    result = run.audit(
        loaded,
        source,
        task=task,
        circuit=claim,
        **asked,
        group_by=group_by,
        exact=exact,
        target=target,
        kind=cast(Any, kind),
        needle=needle,
        dictionary=opened,
        text=ordinary,
        text_column=text_column,
        chat=chat,
        bos=bos,
        keep_text=not no_text,
    )
    if not json:
        _list_checks(result)
    common.deliver(result, out, overwrite=overwrite, as_json=json)
    if strict and result.summary["verdict"] == "fail":
        raise typer.Exit(1)


def _list_checks(result: "Result") -> None:
    width = max(min(shutil.get_terminal_size().columns, 120), 60) if sys.stdout.isatty() else sys.maxsize
    for row in result.tables["checks"].to_dict("records"):
        start = f"{row['check']:<11}{row['verdict']:<14}"
        text, indent = printable(f"{row['reading']} {row['advice']}"), " " * len(start)
        for line in textwrap.wrap(
            text, width, initial_indent=start, subsequent_indent=indent, break_on_hyphens=False
        ):
            common.say(line, sys.stdout)
    common.say("", sys.stdout)
