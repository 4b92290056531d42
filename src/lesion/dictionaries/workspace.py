"""What a training run keeps on disk: its activations, so that memory is flat, and its progress."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import constants
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from lesion.dictionaries.training import Trainer
from lesion.engine.jobs import job
from lesion.engine.jobs.journal import CutShortError, sync
from lesion.errors import LesionError, first_line
from lesion.progress import Progress

_SAVE_SECONDS = 10


def resume(trainer: Trainer, folder: Path, progress: Progress) -> None:
    """Train from the last step that was saved in the folder to the end."""
    path, saved = folder / "state.safetensors", time.monotonic()
    with suppress(FileNotFoundError, SafetensorError):  # A damaged state is trained again.
        trainer.restore(load_file(path))
        progress = progress.at(f"{progress.label}, resumed at step {trainer.step:,} of {trainer.steps:,}")
    for _ in progress.track(range(trainer.step, trainer.steps), trainer.steps - trainer.step):
        trainer.advance()
        if trainer.step == trainer.steps or time.monotonic() - saved > _SAVE_SECONDS:
            save_file(trainer.state(), draft := path.with_suffix(".partial"))
            sync(draft)
            draft.replace(path)
            saved = time.monotonic()


@contextmanager
def workspace(identity: str) -> Iterator[Path]:
    """`identity` is a digest of all that decides the run. Its folder is kept only if the run is cut short."""
    job.go_alone()
    folder = Path(constants.HF_ASSETS_CACHE, "lesion", "training", identity[:24])
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock"), timeout=0):
            folder.mkdir(exist_ok=True)
            job.current().workspaces.append(folder)
            try:
                yield folder
            except CutShortError:
                raise
            except LesionError:  # The same settings would fail in the same way.
                shutil.rmtree(folder, ignore_errors=True)
                raise
            if not job.current().journal:  # Otherwise the job removes it, once its result is safe.
                shutil.rmtree(folder, ignore_errors=True)
    except Timeout:
        raise LesionError(
            "The same training is running in another process. Wait for it, or stop it."
        ) from None
    except (OSError, SafetensorError) as error:
        raise LesionError(
            f"Training cannot use {folder}: {first_line(error)}. Free some space or set HF_ASSETS_CACHE to "
            "another folder."
        ) from error
