"""Where a model's files are, and why they could not be loaded."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from lesion.errors import LesionError, first_line, quote

E = TypeVar("E", bound=BaseException)
# The hub's HTTP library differs between its releases, so `httpx` is whichever it uses.
_NETWORK_ERRORS = (httpx.TransportError, errors.OfflineModeIsEnabled, ConnectionError)


def revision(source: str) -> str | None:
    """The hub commit, if known. The cache keeps each commit's files in a folder named after it."""
    cached = None if Path(source).is_dir() else try_to_load_from_cache(source, "config.json")
    return Path(cached).parent.name if isinstance(cached, str) else None


def check_source(name: str) -> str:
    path = Path(name).expanduser()
    if not name.strip():
        raise LesionError("The model's name is empty. Give a hub name or a folder.")
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
        if not (path / "config.json").is_file():
            raise LesionError(f"The folder {quote(name, 200)} holds no model: it has no config.json.")
        return str(path)
    if os.path.exists(path):  # noqa: PTH110
        raise LesionError(
            f"{quote(name, 200)} is a file. Give the folder that holds the model's config.json."
        )
    if path.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise LesionError(f"The model folder {quote(name, 200)} does not exist.")
    return name


def _causes(error: BaseException | None, kind: type[E] | tuple[type[E], ...]) -> Iterator[E]:
    """The errors of this kind that led to this one. transformers wraps the hub's in a plain OSError."""
    while error is not None:
        if isinstance(error, kind):
            yield error
        error = error.__cause__ or error.__context__


def is_down(source: str) -> bool:
    """Ask once. transformers would retry file after file, for minutes, before it used the cache."""
    try:
        if not Path(source).is_dir():
            get_hf_file_metadata(hf_hub_url(source, "config.json"), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:  # Any other trouble comes up again in loading, and is explained there.
        return any(_causes(error, _NETWORK_ERRORS))
    return False


def explain(name: str, error: Exception, what: str = "model") -> str:
    shown = quote(name, 200)
    statuses = {cause.response.status_code for cause in _causes(error, errors.HfHubHTTPError)}
    if any(_causes(error, errors.GatedRepoError)):
        return f"The {what} {shown} is gated. Accept its terms on the hub, then run `hf auth login`."
    if statuses & {401, 403, 404} or any(
        _causes(error, (errors.RepositoryNotFoundError, errors.HFValidationError))
    ):
        return (
            f"The {what} {shown} was not found: it is no folder here, and the hub does not offer it. "
            "Check the spelling, or run `hf auth login` if it is private."
        )
    if any(_causes(error, (*_NETWORK_ERRORS, errors.LocalEntryNotFoundError))):
        return (
            f"The {what} {shown} is not in the local cache, and the hub cannot be reached. "
            f"Check the network and HF_HUB_OFFLINE, or give a folder that holds the {what}."
        )
    if "trust_remote_code" in str(error):
        return (
            f"The {what} {shown} needs its own code to run. If you trust that code, pass --trust-remote-code "
            "(trust_remote_code=True from Python)."
        )
    return f"The {what} {shown} could not be loaded: {first_line(error)}"
