"""A result as one HTML page."""

import json
import re
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from lesion.data.tokens.examples import Metric
from lesion.errors import LesionError, printable, quote
from lesion.report import prompts, repeat, style
from lesion.report.record import Record, unit_kind
from lesion.report.seal import sealed
from lesion.units import join

KINDS = (
    *("adapt", "audit", "backups", "circuit", "direction", "look", "probe", "prune"),
    *("reproduce", "retrieval", "spectrum", "sweep", "train-dictionary"),
)


def _drawer(kind: str) -> ModuleType:
    """Each kind has a template, and a module in `kinds` with `figures` and perhaps `leaders` and `files`."""
    if kind not in KINDS:
        raise LesionError(f"This release cannot draw a result of kind {quote(kind)}. Upgrade lesion.")
    return import_module(f"lesion.report.kinds.{kind.replace('-', '_')}")


def figures(result: Record) -> dict[str, Figure]:
    with style.styled():
        drawn: dict[str, Figure] = _drawer(result.kind).figures(result)
    return drawn


def files(result: Record) -> dict[str, str]:
    """By name, the content of the files that a result's folder holds for other tools."""
    drawer = _drawer(result.kind)
    return drawer.files(result) if hasattr(drawer, "files") else {}


def render(result: Record) -> str:
    drawer = _drawer(result.kind)
    with style.styled():
        images = {name: style.data_url(figure) for name, figure in drawer.figures(result).items()}
    page = _TEMPLATES.get_template(f"{result.kind}.html").render(
        **vars(result),
        result=result,
        drawer=drawer,
        images=images,
        metric=Metric(result.summary["metric"]) if "metric" in result.summary else None,
        unit_kind=unit_kind(result),
        leaders=drawer.leaders(result).to_dict("records") if hasattr(drawer, "leaders") else [],
        pairs=partial(prompts.pairs, result),
        share_labels=partial(prompts.share_labels, result),
        command=repeat.command(result),
    )
    # A file name can hold a lone surrogate, which UTF-8 cannot.
    return sealed(page.encode(errors="backslashreplace").decode())


class _Environment(Environment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """In a template `row.clear` is the column, which Jinja would take for the dict's method."""
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


def _flags_whole(text: str) -> Markup:
    """A browser would break a line after a flag's hyphens."""
    pieces = re.split(r"(?<!\S)(--[a-z][a-z-]*)", printable(text))
    flag = Markup('<span class="flag">{}</span>')
    return Markup().join(flag.format(piece) if place % 2 else piece for place, piece in enumerate(pieces))


# One for all pages, since it keeps the templates that it has compiled.
_TEMPLATES = _Environment(
    loader=PackageLoader("lesion.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(number=style.number, capital=style.capital, listed=join, parsed=json.loads)
_TEMPLATES.filters.update(printable=printable, flags_whole=_flags_whole)
