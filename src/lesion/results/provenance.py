"""What is needed to repeat a result."""

import platform
from importlib.metadata import version
from typing import Any

from lesion._version import __version__


def provenance(model: dict[str, Any], inputs: dict[str, str], seed: int) -> dict[str, Any]:
    """`inputs` maps each input's role to its SHA-256."""
    versions = {"lesion": __version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in ("torch", "transformers", "numpy")}
    return {"model": model, "inputs": inputs, "versions": versions, "seed": seed}
