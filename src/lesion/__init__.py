"""Test an explanation of a transformer before you trust it.

The names in `__all__` are public. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lesion._version import __version__ as __version__
from lesion.errors import LesionError as LesionError

if TYPE_CHECKING:
    from lesion.data.prompts.sources import read_prompts as read_prompts
    from lesion.engine.loading.loading import load as load
    from lesion.engine.loading.loading import wrap as wrap
    from lesion.engine.model.model import Model as Model
    from lesion.methods.adaptation.run import adapt_dictionary as adapt_dictionary
    from lesion.methods.audit.run import audit as audit
    from lesion.methods.backups.run import find_backups as find_backups
    from lesion.methods.circuits.run import find_circuit as find_circuit
    from lesion.methods.directions.direction import Direction as Direction
    from lesion.methods.directions.run import find_direction as find_direction
    from lesion.methods.interventions.calls import capture as capture
    from lesion.methods.interventions.calls import generate as generate
    from lesion.methods.interventions.calls import run as run
    from lesion.methods.interventions.edit import Edit as Edit
    from lesion.methods.look.run import look as look
    from lesion.methods.probes.run import probe as probe
    from lesion.methods.pruning.compact import load_pruned as load_pruned
    from lesion.methods.pruning.run import prune as prune
    from lesion.methods.retrieval.generating import retrieval_cache as retrieval_cache
    from lesion.methods.retrieval.run import find_retrieval_heads as find_retrieval_heads
    from lesion.methods.spectrum.koopman import Koopman as Koopman
    from lesion.methods.spectrum.run import fit_spectrum as fit_spectrum
    from lesion.methods.sweep.run import sweep as sweep
    from lesion.methods.training.run import train_dictionary as train_dictionary
    from lesion.results.result import Result as Result
    from lesion.results.result import load_result as load_result

# Imported on first use, so that `lesion --help` and opening a result do not wait for torch.
_HOMES = {
    "Direction": "methods.directions.direction",
    "Edit": "methods.interventions.edit",
    "Koopman": "methods.spectrum.koopman",
    "Model": "engine.model.model",
    "Result": "results.result",
    "adapt_dictionary": "methods.adaptation.run",
    "audit": "methods.audit.run",
    "capture": "methods.interventions.calls",
    "find_backups": "methods.backups.run",
    "find_circuit": "methods.circuits.run",
    "find_direction": "methods.directions.run",
    "find_retrieval_heads": "methods.retrieval.run",
    "fit_spectrum": "methods.spectrum.run",
    "generate": "methods.interventions.calls",
    "load": "engine.loading.loading",
    "load_pruned": "methods.pruning.compact",
    "load_result": "results.result",
    "look": "methods.look.run",
    "probe": "methods.probes.run",
    "prune": "methods.pruning.run",
    "read_prompts": "data.prompts.sources",
    "retrieval_cache": "methods.retrieval.generating",
    "run": "methods.interventions.calls",
    "sweep": "methods.sweep.run",
    "train_dictionary": "methods.training.run",
    "wrap": "engine.loading.loading",
}

if not TYPE_CHECKING:
    __all__ = sorted([*_HOMES, "LesionError", "__version__"])

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'lesion' has no attribute {name!r}")
        return getattr(import_module(f"lesion.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
