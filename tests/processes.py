"""What runs in the processes that tests start."""

import itertools
import os
import signal
from pathlib import Path
from unittest import mock

import lesion
from lesion.cli import main
from tests.jobs import passes


def run(arguments, folder, log, *, environment=(), stop=None, file_size=None, save=None):
    """`stop` is (a pass, the signal that arrives during it). Past `file_size`, writes tear and fail."""
    import resource

    os.chdir(folder)
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if file_size:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size, file_size))
    if save:
        return _killed_while_saving(*save)
    with passes(lambda count, _: stop and count == stop[0] and os.kill(os.getpid(), stop[1])):
        main(arguments)


def _killed_while_saving(source, target, moves):
    counter, replace = itertools.count(), Path.replace

    def counted(path, other):
        if next(counter) == moves:
            os.kill(os.getpid(), signal.SIGKILL)
        return replace(path, other)

    with (
        mock.patch.object(Path, "replace", counted),
        mock.patch.object(lesion.Result, "to_html", return_value=""),
    ):
        lesion.load_result(source).save(target, overwrite=True)
