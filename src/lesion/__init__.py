"""Test an explanation of a transformer before you trust it.

The names in `__all__` are public. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lesion._version import __version__
from lesion.errors import LesionError

if TYPE_CHECKING:
    from lesion.data.prompts.sources import read_prompts
    from lesion.engine.loading.loading import load, wrap
    from lesion.engine.model.model import Model
    from lesion.methods.adaptation.run import adapt_dictionary
    from lesion.methods.audit.run import audit
    from lesion.methods.backups.run import find_backups
    from lesion.methods.interventions.calls import capture, generate, run
    from lesion.methods.interventions.edit import Edit
    from lesion.methods.probes.run import probe
    from lesion.methods.pruning.run import prune
    from lesion.methods.retrieval.run import find_retrieval_heads
    from lesion.methods.spectrum.koopman import Koopman
    from lesion.methods.spectrum.run import fit_spectrum
    from lesion.methods.sweep.run import sweep
    from lesion.methods.training.run import train_dictionary
    from lesion.results.result import Result, load_result

__all__ = [
    "Edit",
    "Koopman",
    "LesionError",
    "Model",
    "Result",
    "__version__",
    "adapt_dictionary",
    "audit",
    "capture",
    "find_backups",
    "find_retrieval_heads",
    "fit_spectrum",
    "generate",
    "load",
    "load_result",
    "probe",
    "prune",
    "read_prompts",
    "run",
    "sweep",
    "train_dictionary",
    "wrap",
]

# Imported on first use, so that `lesion --help` and opening a result do not wait for torch.
_HOMES = {
    "Edit": "methods.interventions.edit",
    "Koopman": "methods.spectrum.koopman",
    "Model": "engine.model.model",
    "Result": "results.result",
    "adapt_dictionary": "methods.adaptation.run",
    "audit": "methods.audit.run",
    "capture": "methods.interventions.calls",
    "find_backups": "methods.backups.run",
    "find_retrieval_heads": "methods.retrieval.run",
    "fit_spectrum": "methods.spectrum.run",
    "generate": "methods.interventions.calls",
    "load": "engine.loading.loading",
    "load_result": "results.result",
    "probe": "methods.probes.run",
    "prune": "methods.pruning.run",
    "read_prompts": "data.prompts.sources",
    "run": "methods.interventions.calls",
    "sweep": "methods.sweep.run",
    "train_dictionary": "methods.training.run",
    "wrap": "engine.loading.loading",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'lesion' has no attribute {name!r}")
        return getattr(import_module(f"lesion.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
