"""Write `docs/reference/` from the docstrings and the option declarations.

A command's page has its function's docstring, its options, and then its package's docstring. A package's
docstring is Markdown after its first line, with links that start from `docs/reference/`.
"""

import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import typer

import lesion
from lesion.cli import app
from lesion.cli.running import RunFlags
from lesion.methods.common.declaring import Declared
from lesion.methods.common.options import Options, PromptOptions
from tools.examples import ROOT

FOLDER = ROOT / "docs" / "reference"
NOTICE = "<!-- Written by `make reference`. To change it, change the docstrings. -->"
COMMANDS = typer.main.get_command(app).commands
SHARED = {option.flag: option for group in (PromptOptions, RunFlags) for option in group.declared()}
SHARED_FLAGS = [flag for flag in COMMANDS["sweep"].params if flag.opts[0] in SHARED]
# By page: its title, and the package that it describes.
TOPICS = {
    "prompts": ("Files of prompts", "data.prompts"),
    "text": ("Ordinary text", "data.corpus"),
    "circuit-files": ("Files of circuits", "data.circuits"),
    "dictionary-files": ("Files of SAEs and transcoders", "dictionaries"),
    "results": ("The format of a result", "results"),
}
EDITS = ("Edit", "run", "capture", "generate")
# The rest of a `Model` is internal.
HIDDEN = ("Model",)


def _methods(group: type[Declared] = Options) -> Iterator[type[Options]]:
    for child in group.__subclasses__():
        if "function" in vars(child):
            yield child
        yield from _methods(child)


METHODS = {method.command: method for method in _methods()}


def _manual(package: str) -> str:
    return inspect.getdoc(import_module(package)).partition("\n\n")[2]


def _text(sentence: str) -> str:
    """Plain help as a cell of a table."""
    code = r"--[a-z][a-z-]*|\b[\w.@:,]*[_=@][\w.@=:,]*\w"
    parts = re.split(r"(`[^`]*`)", sentence)
    marked = (x if x.startswith("`") else re.sub(code, r"`\g<0>`", x).replace("|", "&#124;") for x in parts)
    return "".join(marked)


def _row(flag: Any, python: str = "") -> str:
    meaning, _, default = flag.help.removesuffix("]").partition("  [default: ")
    default = default or ("" if flag.default is None or flag.is_flag else str(flag.default))
    choices = (flag.metavar or "").split("|")
    name = " ".join(filter(None, [flag.opts[0], flag.metavar if len(choices) == 1 else ""]))
    listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." * (len(choices) > 1)
    more = f" In Python, {python[0].lower()}{_text(python[1:])}" if python else ""
    shown = "required" if flag.required else f"`{default}`" if default else ""
    return f"| `{name}` | {shown} | {_text(meaning)}{listed}{more} |"


def _table(rows: list[str]) -> str:
    return "\n".join(["| Option | Default | Meaning |", "|---|---|---|", *rows])


def _options(name: str) -> str:
    declared = METHODS[name].declared() if name in METHODS else []
    python = {option.flag: option.python for option in declared}
    flags = [flag for flag in COMMANDS[name].params if flag.opts[0].startswith("--")]
    own = [_row(flag, python.get(flag.opts[0], "")) for flag in flags if not _is_shared(flag)]
    own += [
        f"| `{x.name}=`, in Python only | | {_text(x.help)} |"
        for x in declared
        if x.typed is None and x.flag not in SHARED and x.default is None
    ]
    shared = ", ".join(f"`{flag.opts[0]}`" for flag in flags if _is_shared(flag))
    parts = ["## Options", own and _table(own), shared and f"[Shared options](options.md): {shared}."]
    return "\n\n".join(filter(None, parts))


def _is_shared(flag: Any) -> bool:
    return any(flag.opts == x.opts and flag.help == x.help for x in SHARED_FLAGS)


def _command(name: str) -> list[str]:
    usage = f"lesion {name} {COMMANDS[name].params[0].metavar} [OPTIONS]"
    if name not in METHODS:
        manual = _manual("lesion.papers") if name == "reproduce" else ""
        return [f"# lesion {name}", f"`{usage}`", COMMANDS[name].help, _options(name), manual]
    function = getattr(lesion, METHODS[name].function)
    leading = [x for x in inspect.signature(function).parameters.values() if x.kind is not x.KEYWORD_ONLY]
    call = f"lesion.{function.__name__}({', '.join(x.name for x in leading)}, **options)"
    about, manual = (
        function.__doc__.partition("\n\nArgs:")[0],
        _manual(function.__module__.rpartition(".")[0]),
    )
    return [f"# lesion {name}", f"`{usage}`, or `{call}`", about, _options(name), manual]


def _shared() -> list[str]:
    rows = [_row(flag, SHARED[flag.opts[0]].python) for flag in SHARED_FLAGS]
    return ["# Shared options", _manual(Options.__module__), _table(rows)]


def _signature(member: Any) -> str:
    given = inspect.signature(member).parameters.values()
    bare = [x.replace(annotation=x.empty) for x in given if x.name != "self"]
    return "" if any(x.name.startswith("_") for x in bare) else str(inspect.Signature(bare))


def _docstring(member: Any) -> str:
    """Its indented `name: meaning` lines become a list."""
    text = re.sub(r"(?m)^(Args|Attributes|Returns):\n", r"**\1**\n\n", inspect.getdoc(member))
    text = re.sub(r"(?m)^    (\w+(?:, \w+)*): ", r"- `\1`: ", text)
    return re.sub(r"(?m)^ {4}", "", text)


def _public(name: str) -> Iterator[str]:
    member = getattr(lesion, name)
    made = name not in ("LesionError", "Model", "Result") and _signature(member)
    yield from [f"## {name}", f"`lesion.{name}{made}`" if made else "", _docstring(member)]
    for method in vars(member) if inspect.isclass(member) and name not in HIDDEN else ():
        if not method.startswith("_") and inspect.isroutine(getattr(member, method)):
            signature = _signature(getattr(member, method))
            yield from [f"### {name}.{method}", f"`{method}{signature}`", _docstring(getattr(member, method))]


def _python() -> list[str]:
    homes = {method.function: name for name, method in METHODS.items()} | dict.fromkeys(EDITS, "edits")
    links = ", ".join(f"[`{name}`]({homes[name]}.md)" for name in sorted(homes, key=str.lower))
    others = [name for name in lesion.__all__ if name not in homes and name != "__version__"]
    about = f"These have pages of their own: {links}. `lesion.__version__` is the release."
    return ["# Python", about, *(part for name in sorted(others, key=str.lower) for part in _public(name))]


def pages() -> dict[str, str]:
    """By file name."""
    found = {name: _command(name) for name in COMMANDS} | {"options": _shared(), "python": _python()}
    found |= {name: [f"# {title}", _manual(f"lesion.{home}")] for name, (title, home) in TOPICS.items()}
    calls = (part for name in EDITS for part in _public(name))
    found["edits"] = ["# Edits, run, capture and generate", *calls, _manual("lesion.methods.interventions")]
    index = (f"- [{parts[0].removeprefix('# ')}]({name}.md)" for name, parts in found.items())
    found["README"] = ["# Reference", "\n".join(index)]
    return {f"{name}.md": "\n\n".join(filter(None, [NOTICE, *parts])) + "\n" for name, parts in found.items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, text in pages().items():
        (FOLDER / name).write_text(text, encoding="utf-8")
