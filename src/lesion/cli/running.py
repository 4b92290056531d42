"""The steps of every command that runs a model: check the destination, load, run, and deliver the result."""

import hashlib
import json
import re
import shutil
import sys
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import lesion
from lesion.cli import launch
from lesion.engine.jobs import job
from lesion.errors import printable
from lesion.methods.common.declaring import Declared, Option, switch
from lesion.methods.common.options import Options

if TYPE_CHECKING:
    from lesion.engine.model.model import Model
    from lesion.results.result import Result


@dataclass(kw_only=True)
class LoadFlags(Declared):
    device: Option[str] = Option("auto", "A torch device. auto takes a GPU if there is one.", "NAME")
    dtype: Option[str] = Option(
        "auto",
        "The precision. auto takes float32 if it fits, else bfloat16.",
        "auto|float32|bfloat16|float16",
    )
    trust_remote_code: Option[bool] = switch(False, "Run the code that comes with the checkpoint.")
    device_map: Option[Any] = Option(None, "Split the weights over all GPUs, and offload the rest.", "auto")
    max_memory: Option[str | None] = Option(
        None, "What the weights and a batch may take on each device, such as 40GB.", "SIZE"
    )
    json: Option[bool] = switch(False, "Print the summary as JSON.")

    def load(self, name: str) -> "Model":
        launch.current().keep_work()
        names = ("device", "dtype", "trust_remote_code", "device_map", "max_memory")
        return lesion.load(name, **{option: getattr(self, option) for option in names})


@dataclass(kw_only=True)
class RunFlags(LoadFlags):
    out: Option[Path | None] = Option(
        None, "The result's folder. By default, one under runs/.", "DIR", Path.expanduser, typed=Path
    )
    overwrite: Option[bool] = switch(False, "Replace a result that is already in --out.")

    def check_out(self, options: Options, model: str | None) -> None:
        """Raise now what saving would raise after the run."""
        from lesion.results.folder import check_apart, check_destination, named_inputs
        from lesion.results.storage import file_names

        if not launch.leads():  # The folder need not exist on its machine.
            return
        if self.out is None:
            check_destination(Path("runs"), overwrite=True)
            return
        files, weights = [*file_names(options.tables), *options.other_files()], [model, *options.weights()]
        check_destination(self.out, overwrite=self.overwrite, files=files)
        inputs = named_inputs(options.settings()) + named_inputs(vars(options))
        check_apart(self.out, files, inputs=inputs, weights=filter(None, weights))

    def deliver(self, result: "Result") -> None:
        job.go_alone()
        folder = result.save(self.out or _default_folder(result), overwrite=self.overwrite or not self.out)
        launch.current().drop_work()
        for warning in result.warnings:
            say(f"Warning: {warning}", sys.stderr, wrap=True)
        if self.json:
            print(json.dumps(result.summary, indent=2))
        else:
            say(result.summary["finding"], sys.stdout, wrap=True)
        say(f"Report: {folder / 'report.html'}", sys.stderr if self.json else sys.stdout)


def run_method(name: str, options: Options, flags: RunFlags) -> None:
    flags.check_out(options, name)
    model = flags.load(name)
    options.load_models(replace(flags, dtype=str(model.dtype)).load)
    flags.deliver(getattr(lesion, options.function).run(model, options))


def say(text: str, stream: TextIO, *, wrap: bool = False) -> None:
    """Print text that may hold a user's, without letting it control the terminal."""
    encoding = stream.encoding or "utf-8"
    text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
    if wrap and stream.isatty():
        text = textwrap.fill(text, min(shutil.get_terminal_size().columns, 100), break_on_hyphens=False)
    print(text, file=stream, flush=True)


def _default_folder(result: "Result") -> Path:
    """Named from all that decides the result, so that a repeat replaces only itself."""
    model, settings = result.provenance["model"], result.settings
    identity = json.dumps([model, result.provenance["inputs"], settings], sort_keys=True)
    sources = (settings.get(name) for name in ("name", "task", "prompts", "needles", "retrieval", "text"))
    words = (result.kind, Path(model["name"]).name, Path(next(filter(None, sources), "default")).stem)
    name = "-".join(re.sub(r"[^\w.-]+", "_", word)[:40] for word in words)
    return Path("runs") / f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
