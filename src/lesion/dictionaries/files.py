"""Find a dictionary in a folder, on the hub or in a result, and write one."""

import glob
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import snapshot_download

from lesion.dictionaries import dictionary_learning, sae_lens, scopes, sparsify
from lesion.dictionaries.dictionary import Dictionary
from lesion.engine.loading import hub
from lesion.errors import LesionError, quote
from lesion.results.result import Result
from lesion.results.storage import SavedFolder
from lesion.sites import Site, names_module, parse_site

FOLDER = "dictionary"
"""A result's subfolder."""
_READERS: dict[str, Callable[[Path], Dictionary]] = {
    sae_lens.WEIGHTS: sae_lens.read,
    sparsify.WEIGHTS: sparsify.read,
    "params.npz": scopes.read_gemma_1,
    "params.safetensors": scopes.read_gemma_2,
    scopes.LLAMA_WEIGHTS: scopes.read_llama,
    "ae.pt": dictionary_learning.read,
}
"""By where the weights are in a dictionary's folder."""
_SINGLE_FILES = {"*.npz": scopes.read_gemma_1, "*.sae.pt": scopes.read_qwen}
_CONFIGS = ("cfg.json", "config.json", scopes.LLAMA_CONFIG)


@dataclass(frozen=True)
class Opened:
    """A dictionary whose site is known."""

    dictionary: Dictionary
    site: Site
    path: str | None
    """As it was given. None for a result in memory."""
    folder: str | None
    site_given: str | None
    """The user's site, if the file names none."""

    @property
    def provenance(self) -> dict[str, list[str]]:
        """A result records the folders that it must not replace."""
        return {"folders": [self.folder] if self.folder else []}

    @property
    def name(self) -> str:
        """For messages."""
        return _name(self.path)


DictionaryLike = str | os.PathLike[str] | Result


def open_dictionary(source: DictionaryLike | Opened, site: str | None = None) -> Opened:
    if isinstance(source, Opened):
        return source
    asked = None if site is None else parse_site(site)
    path = folder = None
    if isinstance(source, Result):
        if FOLDER not in source._attachments:
            raise LesionError(f"This {source.kind} result holds no dictionary.")
        if isinstance(attachment := source._attachments[FOLDER], SavedFolder):
            folder = str(attachment.source)
        with tempfile.TemporaryDirectory() as scratch:
            attachment(Path(scratch, FOLDER))
            dictionary = read_dictionary(Path(scratch, FOLDER))
    elif isinstance(source, str | os.PathLike):
        path = os.fspath(source)
        weights = _locate(path)
        dictionary, folder = read_dictionary(weights), str(weights.parent.resolve())
    else:
        raise LesionError(f"A dictionary must be a path or a result that holds one, not {quote(source)}.")
    name = _name(path)
    if dictionary.boosts:
        raise LesionError(f"{name} predicts another dictionary's error, so it cannot be used by itself.")
    if asked and (asked == dictionary.rival or dictionary.may_transcode):
        dictionary = replace(dictionary, site=None, transcoder=bool(asked.input))
    dictionary = replace(dictionary, rival=None) if asked else dictionary
    stated, asked = (
        s.as_transcoder() if s and dictionary.transcoder else s for s in (dictionary.site, asked)
    )
    if stated and asked and not stated.coincides(asked):
        raise LesionError(f"{name} is for the site {stated}, not {asked}. Leave out --site.")
    if (found := stated or asked) is None:
        raise LesionError(f"{name} names no site that lesion knows. Give it, as in --site 6.resid_post.")
    if found.input and not dictionary.transcoder:
        raise LesionError(f"{name} is an SAE, and {found} is a transcoder's input. Name the SAE's own site.")
    by_module = dictionary.by_module or (not stated and names_module(str(site)))
    return Opened(
        replace(dictionary, site=found, by_module=by_module), found, path, folder, None if stated else site
    )


def read_dictionary(path: Path) -> Dictionary:
    """From a folder or its file of weights."""
    weights = _weights_in(path, str(path)) if path.is_dir() else path
    if (reader := _reader(weights)) is None:
        raise LesionError(f"{quote(str(path), 200)} is no dictionary that lesion knows: {_formats()}.")
    return reader(weights)


def _reader(weights: Path) -> Callable[[Path], Dictionary] | None:
    return next(
        (read for name, read in (_READERS | _SINGLE_FILES).items() if weights.absolute().match(name)), None
    )


def format_for(dictionary: Dictionary) -> str:
    """SAELens's, unless it came from sparsify, which no longer reads signed codes."""
    return (
        "sparsify" if dictionary.format == "sparsify" and dictionary.activation != "abstopk" else "sae_lens"
    )


def write_dictionary(dictionary: Dictionary, folder: Path) -> None:
    (sparsify if format_for(dictionary) == "sparsify" else sae_lens).write(dictionary, folder)


def _name(path: str | None) -> str:
    return f"The dictionary {quote(path, 200)}" if path else "The dictionary"


def _locate(name: str) -> Path:
    path = Path(name).expanduser()
    if not name.strip():
        raise LesionError(
            "The dictionary's name is empty. Give a folder, or OWNER/REPOSITORY/SUBFOLDER on the hub."
        )
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an overlong name)
        return _weights_in(path.parent, name) if path.name in _CONFIGS else path
    if os.path.isdir(path):  # noqa: PTH112
        return _weights_in(path, name)
    parts = name.removeprefix("hf://").strip("/").split("/")
    local = path.is_absolute() or name.startswith(".") or os.path.isdir(parts[0])  # noqa: PTH112
    if len(parts) < 2 or ".." in parts or local:
        raise LesionError(f"The dictionary folder {quote(name, 200)} does not exist.")
    found = _download(name, "/".join(parts[:2]), "/".join(parts[2:]))
    return found if found.is_file() else _weights_in(found, name)


def _download(name: str, repository: str, inner: str) -> Path:
    """One dictionary's folder, or a single file of weights. A repository may hold thousands."""
    for file in (*_READERS, *_CONFIGS):
        inner = f"/{inner}".removesuffix(f"/{file}").lstrip("/")
    single = any(map(Path(inner).match, _SINGLE_FILES))
    wanted = [inner] if single else [Path(inner, file).as_posix() for file in (*_READERS, *_CONFIGS)]
    try:
        return Path(snapshot_download(repository, allow_patterns=list(map(glob.escape, wanted))), inner)
    except Exception as error:  # The hub's errors are of many kinds.
        raise LesionError(hub.explain(name, error, "dictionary")) from error


def _weights_in(folder: Path, name: str) -> Path:
    for place in (folder, folder / FOLDER):
        if found := [place / file for file in _READERS if (place / file).is_file()]:
            return found[0]
    patterns = [*(f"*/{file}" for file in _READERS), *_SINGLE_FILES]
    inner = sorted(path.relative_to(folder).parts[0] for pattern in patterns for path in folder.glob(pattern))
    hint = (
        f"Name one inside it, such as {quote(inner[0])}"
        if inner
        else "Name the subfolder or file that has one"
    )
    raise LesionError(f"{quote(name, 200)} holds no dictionary: {_formats()}. {hint}.")


def _formats() -> str:
    return f"its weights would be in {', '.join(_READERS)} or layerN.sae.pt"
