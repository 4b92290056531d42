"""What every command shares: flags, its launch, loading the model, and delivering the result."""

import functools
import hashlib
import inspect
import json
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO, cast

import typer

from lesion.cli import launch
from lesion.engine.jobs import job
from lesion.errors import LesionError, printable

if TYPE_CHECKING:
    from lesion.data.prompts.sources import PromptSet
    from lesion.dictionaries.files import Opened
    from lesion.engine.model.model import Model
    from lesion.results.result import Result

ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A hub name, such as openai-community/gpt2, or a folder.")
]
Task = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Built-in prompts: ioi, ioi-coax, induction, greater-than or agreement."
    ),
]
Prompts = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help="A table (CSV, TSV, JSON, Parquet or a dataset's folder) with a prompt column and, optionally, "
        "answer, wrong_answer, counterfactual and span:NAME. Or one prompt a line.",
    ),
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ROLE=NAME,...", help="Which column plays which role, such as prompt=query,answer=capital."
    ),
]
Join = Annotated[
    str,
    typer.Option(metavar="auto|space|none", help="What comes before an answer where you wrote no space."),
]
Text = Annotated[
    str | None,
    typer.Option(
        metavar="PATH", help="Ordinary text: a file, a folder or a table. By default the model's own."
    ),
]
EvalText = Annotated[
    str | None, typer.Option(metavar="PATH", help="Text to measure on. By default a held-out part of --text.")
]
TextColumn = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="A table's column of text, if it is not named text.")
]
GroupBy = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="Keep each group on one side of the held-out split.")
]
Length = Annotated[int, typer.Option(metavar="N", help="Tokens in a window of text.")]
DictionaryPath = Annotated[
    str | None,
    typer.Option(
        "--dictionary",
        metavar="PATH",
        help="An SAE or transcoder whose features are units: a folder, or OWNER/REPOSITORY/SUBFOLDER on the "
        "hub.",
    ),
]
DictionarySite = Annotated[
    str | None,
    typer.Option(
        "--site",
        metavar="SITE",
        help="Where the dictionary sits, such as 6.resid_pre, if its file does not say.",
    ),
]
Layers = Annotated[list[str] | None, typer.Option(metavar="LIST", help="Only these layers, such as 0-5,9.")]
Ablation = Annotated[str, typer.Option(metavar="zero|mean|resample", help="What replaces a unit's output.")]
Holdout = Annotated[
    float,
    typer.Option(metavar="FRACTION", help="Share of the prompts kept for the causal checks. 0 skips them."),
]
TargetKind = Annotated[
    str, typer.Option(metavar="auto|numeric|log|categorical", help="How to read the target.")
]
MetricName = Annotated[
    str | None,
    typer.Option(
        "--metric",
        metavar="NAME",
        help="logit_difference, log_probability or kl. By default the answers decide.",
    ),
]
Chat = Annotated[bool, typer.Option("--chat", help="Write the prompts in the tokenizer's chat template.")]
Bos = Annotated[
    bool, typer.Option("--bos", help="Start prompts with a BOS token, if the tokenizer does not.")
]
NoText = Annotated[
    bool, typer.Option("--no-text", help="Keep the input's text and tokens out of the result.")
]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The result's folder. By default, one under runs/.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a result that is already in --out.")]
Seed = Annotated[int, typer.Option(metavar="N", help="Fixes the built-in prompts and every random draw.")]
Device = Annotated[
    str,
    typer.Option(
        metavar="NAME", help="A torch device, such as cpu or cuda, or auto for cuda if there is one."
    ),
]
Dtype = Annotated[str, typer.Option(metavar="float32|bfloat16|float16", help="The precision to run in.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the code that comes with the checkpoint.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")]

DeviceMap = Annotated[
    str | None, typer.Option(metavar="auto", help="Offload the weights that do not fit on the device.")
]
MaxMemory = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="What the weights and a batch may take on the device, such as 40GB."),
]
_ADDED = {"device_map": DeviceMap, "max_memory": MaxMemory}


def runs_model(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command resume and run under torchrun, and give it `--device-map` and `--max-memory`.

    It calls `check_out`, `load_model` and `deliver`, in that order. Its options are known to them.
    """

    @functools.wraps(command)
    def launched(**given: Any) -> None:
        _quieten()
        added, target = {name: given.pop(name) for name in _ADDED}, None
        if "out" in given:
            target = Path(given["out"] or _unnamed(command.__name__, given)).expanduser()
        with launch.Launch(target, **added, options=given).running():
            command(**given)

    own, kind = inspect.signature(command), inspect.Parameter.KEYWORD_ONLY
    flags = [inspect.Parameter(name, kind, default=None, annotation=hint) for name, hint in _ADDED.items()]
    cast(Any, launched).__signature__ = own.replace(parameters=[*own.parameters.values(), *flags])
    launched.__annotations__ = command.__annotations__ | _ADDED
    return launched


def _unnamed(command: str, given: dict[str, Any]) -> Path:
    """Stands in for a result's default folder, whose name is known only at the end."""
    deciding = {name: value for name, value in given.items() if name not in ("json", "overwrite")}
    identity = json.dumps(deciding, sort_keys=True, default=str)
    return Path("runs", f"{command.replace('_', '-')}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}")


def say(text: str, stream: TextIO, *, wrap: bool = False) -> None:
    """Print text that may hold a user's, without letting it control the terminal."""
    encoding = stream.encoding or "utf-8"
    text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
    if wrap and stream.isatty():
        text = textwrap.fill(text, min(shutil.get_terminal_size().columns, 100), break_on_hyphens=False)
    print(text, file=stream, flush=True)


def read_prompts(path: str | None, columns: list[str] | None, join: str) -> "PromptSet | None":
    from lesion.data.prompts import sources

    if path is not None:
        return sources.read_prompts(Path(path), columns=",".join(columns) if columns else None, join=join)
    if columns or join != "auto":
        raise LesionError("--columns and --join are for a file of prompts. Add --prompts FILE.")
    return None


def check_out(
    out: Path | None, overwrite: bool, model: str | None, tables: Iterable[str], folders: Iterable[str] = ()
) -> None:
    from lesion.results.folder import check_apart, check_destination, named_inputs
    from lesion.results.storage import file_names

    if not launch.leads():  # The folder need not exist on its machine.
        return
    if out is None:
        check_destination(Path("runs"), overwrite=True)
    else:
        files, inputs = [*file_names(tables), *folders], named_inputs(launch.current().options)
        check_destination(out.expanduser(), overwrite=overwrite, files=files)
        check_apart(out.expanduser(), files, inputs=inputs, weights=[model] if model else [])


def _quieten() -> None:
    """The libraries' notes and retry logs would bury the one message that matters."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def open_dictionary(path: str, site: str | None, out: Path | None) -> "Opened":
    _quieten()
    from lesion.dictionaries import files
    from lesion.results.folder import check_apart

    opened = files.open_dictionary(path, site)
    if out is not None and opened.folder:
        check_apart(out.expanduser(), [files.FOLDER], weights=[opened.folder])
    return opened


def load_model(name: str, device: str, dtype: str, trust_remote_code: bool) -> "Model":
    (own := launch.current()).keep_work()
    say(f"Loading {name}...", sys.stderr)
    _quieten()
    from lesion.engine.loading.loading import load

    return load(
        name,
        device=device,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        device_map=cast(Any, own.device_map),
        max_memory=own.max_memory,
    )


def deliver(result: "Result", out: Path | None, *, overwrite: bool, as_json: bool) -> None:
    job.go_alone()
    folder = result.save(out or _default_folder(result), overwrite=overwrite or out is None)
    launch.current().drop_work()
    for warning in result.warnings:
        say(f"Warning: {warning}", sys.stderr, wrap=True)
    if as_json:
        print(json.dumps(result.summary, indent=2))
    else:
        say(result.summary["finding"], sys.stdout, wrap=True)
    say(f"Report: {folder / 'report.html'}", sys.stderr if as_json else sys.stdout)


def _default_folder(result: "Result") -> Path:
    """Named from all that decides the result, so that a repeat replaces only itself."""
    model, settings = result.provenance["model"], result.settings
    identity = json.dumps([model, result.provenance["inputs"], settings], sort_keys=True)
    sources = (settings.get(name) for name in ("name", "task", "prompts", "needles", "retrieval", "text"))
    words = (result.kind, Path(model["name"]).name, Path(next(filter(None, sources), "default")).stem)
    name = "-".join(re.sub(r"[^\w.-]+", "_", word)[:40] for word in words)
    return Path("runs") / f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
