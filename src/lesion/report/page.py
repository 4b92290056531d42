"""A result as one HTML page."""

import json
import re
from functools import partial
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from lesion.data.tokens.examples import Metric
from lesion.errors import LesionError, printable, quote
from lesion.report import prompts, repeat, style
from lesion.report.kinds import (
    adapt,
    audit,
    backups,
    probe,
    prune,
    reproduce,
    retrieval,
    spectrum,
    sweep,
    train_dictionary,
)
from lesion.report.record import Record
from lesion.report.seal import sealed
from lesion.units import join, parse_units

_KINDS = {
    "adapt": adapt,
    "audit": audit,
    "backups": backups,
    "sweep": sweep,
    "train-dictionary": train_dictionary,
    "prune": prune,
    "probe": probe,
    "retrieval": retrieval,
    "spectrum": spectrum,
    "reproduce": reproduce,
}


def figures(result: Record) -> dict[str, Figure]:
    if result.kind not in _KINDS:
        raise LesionError(f"This release cannot draw a result of kind {quote(result.kind)}. Upgrade lesion.")
    with style.styled():
        drawn: dict[str, Figure] = _KINDS[result.kind].figures(result)
    return drawn


def render(result: Record) -> str:
    images = {name: style.data_url(figure) for name, figure in figures(result).items()}
    environment = _Environment(
        loader=PackageLoader("lesion.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": style.number,
        "listed": join,
        "parsed": json.loads,
        "printable": printable,
    }
    environment.filters["flags_whole"] = _flags_whole
    environment.filters["of_kind"] = _of_kind
    page = environment.get_template(f"{result.kind}.html").render(
        **vars(result),
        images=images,
        metric=Metric(result.summary["metric"]) if "metric" in result.summary else None,
        leaders=_KINDS[result.kind].leaders(result).to_dict("records"),
        pairs=partial(prompts.pairs, result),
        share_labels=partial(prompts.share_labels, result),
        axis_note=partial(sweep.axis_note, result),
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


def _of_kind(units: list[str], *kinds: str) -> list[str]:
    return [unit for unit in units if parse_units([unit], places=True)[0].kind.word in kinds]


def _flags_whole(text: str) -> Markup:
    """A browser would break a line after a flag's hyphens."""
    pieces = re.split(r"(?<!\S)(--[a-z][a-z-]*)", printable(text))
    flag = Markup('<span class="flag">{}</span>')
    return Markup().join(flag.format(piece) if place % 2 else piece for place, piece in enumerate(pieces))
