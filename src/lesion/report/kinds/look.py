"""The parts of a `look` result's page. They are tables and one image, so that the page is made at once."""

import base64
import io
from typing import Any

import numpy as np
from matplotlib import image
from matplotlib.figure import Figure

from lesion.report.record import Record


def figures(result: Record) -> dict[str, Figure]:
    return {}


def patterns(result: Record) -> str:
    """One image of every head's attention: a row of squares for each layer, and a pixel for each weight."""
    weights, buffer = result.arrays["attention"].astype(np.float32), io.BytesIO()
    tiles = np.sqrt(weights).transpose(0, 2, 1, 3).reshape(weights.shape[0] * weights.shape[2], -1)
    image.imsave(buffer, tiles, 0, 1, "Blues", format="png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def leading_head(result: Record) -> str:
    """The one that writes most, or else the first."""
    units = [*map(str, result.tables["attribution"]["unit"])] if "attribution" in result.tables else []
    return next((unit for unit in units if "H" in unit), f"L{result.summary['attention_layers'][0]}H0")


def lens_rows(result: Record, row: int) -> list[tuple[Any, list[dict[Any, Any]]]]:
    """From the last layer down, each with its cells by position."""
    layers = result.tables["lens"].query("row == @row").groupby("layer")
    return [(layer, cells.sort_values("position").to_dict("records")) for layer, cells in layers][::-1]


def predictions(result: Record, row: int) -> list[dict[Any, Any]]:
    """Those after the prompt's last token."""
    own = result.tables["predictions"].query("row == @row")
    return list(own[own["position"] == own["position"].max()].to_dict("records"))


def shade(value: float, most: float) -> str:
    """A background: blue above zero, and orange below."""
    share = min(abs(value) / most, 1) if most else 0
    return f"background: rgba({'37, 99, 168' if value > 0 else '194, 65, 12'}, {0.6 * share:.2f})"
