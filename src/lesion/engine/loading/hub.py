"""Where a model's files are, and why they could not be loaded."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from lesion.engine.forward.batching import is_exhausted
from lesion.errors import LesionError, first_line, quote

CONFIG, ADAPTER = "config.json", "adapter_config.json"
_UNREACHABLE = "cannot be reached. Check the network and HF_HUB_OFFLINE"
E = TypeVar("E", bound=BaseException)
# The hub's HTTP library differs between its releases, so `httpx` is whichever it uses.
_NETWORK_ERRORS = (httpx.TransportError, errors.OfflineModeIsEnabled, ConnectionError)


@dataclass(frozen=True)
class Source:
    """A folder, or a repository on the hub."""

    name: str
    """As the user gave it, with any `@revision`."""
    place: str
    revision: str | None = None
    outage: str | None = None
    """What is wrong with the hub, if `place` is its folder in the cache for that reason."""

    @property
    def shown(self) -> str:
        return quote(self.name, 200)

    def has(self, file: str) -> bool:
        if Path(self.place).is_dir():
            return Path(self.place, file).is_file()
        with suppress(errors.EntryNotFoundError):
            return bool(hf_hub_download(self.place, file, revision=self.revision))
        return False

    def commit(self) -> str | None:
        """If it is known. The cache keeps each commit's files in a folder named after it."""
        if Path(self.place).is_dir():
            return Path(self.place).name if self.outage else None
        folder = _cached(self.place, self.revision)
        return folder.name if folder else None

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The hub, tokenizers and safetensors each have their own kinds.
            if isinstance(error, LesionError) or is_exhausted(error):
                raise
            partial = f" The cached copy may be incomplete, and the hub {self.outage}." * bool(self.outage)
            raise LesionError(explain(self.name, error) + partial) from error


def find(name: str, revision: str | None = None) -> Source:
    """`OWNER/MODEL@REVISION` also gives a revision. Nothing is downloaded."""
    if revision is not None:
        name = f"{name}@{revision}"
    path, (repository, _, revision) = Path(name).expanduser(), name.partition("@")
    if not repository.strip():
        raise LesionError("The model's name is empty. Give a hub name or a folder.")
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
        if not any((path / file).is_file() for file in (CONFIG, ADAPTER)):
            raise LesionError(f"The folder {quote(name, 200)} holds no model: it has no {CONFIG}.")
        return Source(name, str(path))
    if os.path.exists(path):  # noqa: PTH110
        raise LesionError(f"{quote(name, 200)} is a file. Give the folder that holds the model's {CONFIG}.")
    if os.path.isdir(Path(repository).expanduser()):  # noqa: PTH112
        raise LesionError(f"{quote(repository, 200)} is a folder, and only the hub has revisions.")
    if path.is_absolute() or name.startswith(".") or repository.count("/") > 1:
        raise LesionError(f"The model folder {quote(name, 200)} does not exist.")
    return _on_hub(name, repository, revision or None)


def _on_hub(name: str, repository: str, revision: str | None) -> Source:
    """Ask once. Given a name, transformers would retry for minutes before it used the cache."""
    try:
        url = hf_hub_url(repository, CONFIG, revision=revision)
        get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:  # Any other trouble comes up again in loading, and is explained there.
        if outage := _outage(error):
            if folder := _cached(repository, revision):
                return Source(name, str(folder), outage=outage)
            raise LesionError(explain(name, error)) from error
    return Source(name, repository, revision)


def _cached(repository: str, revision: str | None) -> Path | None:
    files = (try_to_load_from_cache(repository, file, revision=revision) for file in (CONFIG, ADAPTER))
    return next((Path(file).parent for file in files if isinstance(file, str)), None)


def _causes(error: BaseException | None, kind: type[E] | tuple[type[E], ...]) -> Iterator[E]:
    """The errors of this kind that led to this one. transformers wraps the hub's in a plain OSError."""
    while error is not None:
        if isinstance(error, kind):
            yield error
        error = error.__cause__ or error.__context__


def _status(error: Exception) -> int:
    return next((cause.response.status_code for cause in _causes(error, errors.HfHubHTTPError)), 0)


def _outage(error: Exception) -> str | None:
    if (status := _status(error)) == 429:
        return "limits this address's requests (429). Wait, or run `hf auth login` for a higher limit"
    if status >= 500:
        return f"is failing ({status}). Try again later"
    return _UNREACHABLE if any(_causes(error, _NETWORK_ERRORS)) else None


def explain(name: str, error: Exception, what: str = "model") -> str:
    shown, status = quote(name, 200), _status(error)
    if any(_causes(error, errors.GatedRepoError)):
        return f"The {what} {shown} is gated. Accept its terms on the hub, then run `hf auth login`."
    if any(_causes(error, errors.RevisionNotFoundError)):
        return f"The {what} {shown} names a revision that its repository lacks. Give a branch, tag or commit."
    if status == 403:
        return (
            f"Access to the {what} {shown} was refused (403). Your token may lack the permission, or a proxy "
            "or mirror may not offer it."
        )
    if status in (401, 404) or any(
        _causes(error, (errors.RepositoryNotFoundError, errors.HFValidationError))
    ):
        return (
            f"The {what} {shown} was not found: it is no folder here, and the hub does not offer it. "
            "Check the spelling, or run `hf auth login` if it is private."
        )
    if _outage(error) or any(_causes(error, errors.LocalEntryNotFoundError)):
        return (
            f"The {what} {shown} is not in the local cache, and the hub "
            f"{_outage(error) or _UNREACHABLE}, or give a folder that holds the {what}."
        )
    if "trust_remote_code" in str(error):
        return (
            f"The {what} {shown} needs its own code to run. If you trust that code, pass --trust-remote-code "
            "(trust_remote_code=True from Python)."
        )
    return f"The {what} {shown} could not be loaded: {first_line(error)}"
