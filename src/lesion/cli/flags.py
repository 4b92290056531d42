"""Make a command whose flags are some classes of options."""

import hashlib
import inspect
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from lesion.cli.launch import Launch
from lesion.methods.common.declaring import REQUIRED, Declared, Option

MODEL = typer.Argument(metavar="MODEL", help="A hub name, such as openai-community/gpt2, or a folder.")
_KEYWORD = inspect.Parameter.KEYWORD_ONLY


def command(
    name: str, run: Callable[..., None], *groups: type[Declared], argument: Any = MODEL
) -> Callable[..., None]:
    """A function for typer. It calls `run` with the argument, and with an instance of each group.

    A required option that has no flag takes the argument too.
    """

    def launched(argument: str, **given: Any) -> None:
        _quieten()
        target = (
            Path(given["out"] or _unnamed(name, argument, given)).expanduser() if "out" in given else None
        )
        values = [_values(group, argument, given) for group in groups]
        with Launch(target=target, keep_text=values[0].get("keep_text", True)).running():
            run(argument, *(group(**keywords) for group, keywords in zip(groups, values, strict=True)))

    first = inspect.Parameter("argument", _KEYWORD, annotation=Annotated[str, argument])
    parameters = [first, *(_parameter(x) for group in groups for x in group.declared() if x.typed)]
    vars(launched)["__signature__"] = inspect.Signature(parameters)
    launched.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    launched.__doc__ = run.__doc__ or groups[0].__doc__
    return launched


def _parameter(option: Option[Any]) -> inspect.Parameter:
    text, default = option.help, option.default
    if default is True:
        text, default = f"Do not {text[0].lower()}{text[1:]}", False
    elif option.typed == list[str] and default is not None:
        text, default = f"{text}  [default: {str(default).strip('()').replace(' ', '')}]", None
    # Whether a file can be read is for its reader to say.
    flag = typer.Option(option.flag, metavar=option.metavar, help=text, readable=False)
    default = inspect.Parameter.empty if default is REQUIRED else default
    return inspect.Parameter(option.name, _KEYWORD, default=default, annotation=Annotated[option.typed, flag])


def _values(group: type[Declared], argument: str, given: dict[str, Any]) -> dict[str, Any]:
    """As Python would pass them."""
    values: dict[str, Any] = {}
    for option in group.declared():
        if option.typed is None:
            values |= {option.name: argument} if option.default is REQUIRED else {}
        elif option.typed != list[str]:
            values[option.name] = not given[option.name] if option.default is True else given[option.name]
        elif given[option.name]:
            values[option.name] = ",".join(given[option.name])
    return values


def _unnamed(name: str, argument: str, given: dict[str, Any]) -> Path:
    """Stands in for a result's default folder, whose name is known only at the end."""
    ignored = ("json", "overwrite", "device_map", "max_memory")
    deciding = {option: value for option, value in given.items() if option not in ignored}
    identity = json.dumps([argument, deciding], sort_keys=True, default=str)
    return Path("runs", f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}")


def _quieten() -> None:
    """The libraries' notes and retry logs would bury the one message that matters."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
