"""Real processes, real signals and writes that really fail."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import lesion
from lesion.papers.planted import key_prompts
from lesion.results import folder
from tests import processes
from tests.jobs import assert_same_result, passes

PRELOADED = ["lesion.cli", "lesion.methods.backups.run", "lesion.engine.loading.loading", "pandas.testing"]
PRELOADED += ["transformers.models.gpt2.modeling_gpt2", "transformers.models.auto.tokenization_auto"]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="signals, fork and the loopback's name")


@pytest.fixture(scope="module")
def command(planted_folder, tmp_path_factory):
    prompts = tmp_path_factory.mktemp("prompts") / "prompts.csv"
    pd.DataFrame(key_prompts(12)).to_csv(prompts, index=False)
    return ["backups", str(planted_folder), "--prompts", str(prompts), "--primary", "L2H0"]


@pytest.fixture(scope="module")
def whole(command):
    """The uninterrupted result, and how many passes it takes."""
    with passes() as made:
        result = lesion.find_backups(lesion.load(command[1]), command[3], primary="L2H0", progress=False)
    return result, len(made)


@pytest.fixture
def start(tmp_path):
    """Starts a command in a process, forked from one that has done the imports."""
    context, started = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(PRELOADED)

    def run(arguments, **options):
        log = tmp_path / f"{len(started)}.log"
        process = context.Process(target=processes.run, args=(arguments, tmp_path, log), kwargs=options)
        process.start()
        started.append(process)

        def finish():
            process.join(120)
            return process.exitcode, log.read_text()

        return finish

    yield run
    for process in started:
        process.kill()


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def test_after_ctrl_c_sigterm_kill_and_a_full_disk_the_same_command_goes_on(command, whole, start, cli):
    expected, count = whole
    status, said = start(command, file_size=2000)()
    assert (status, "Cannot keep the work in" in said, "same command goes on" in said) == (2, True, True)
    for stop, code in ((signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        status, said = start(command, stop=(count // 4, stop))()
        assert (status, "Traceback" in said, "same command goes on" in said) == (code, False, code > 0)
    with passes() as rest:
        status, _, said = cli(*command)
    assert (status, "resumed at" in said) == (0, True)
    assert len(rest) < count / 2
    (result,) = Path("runs").iterdir()
    assert_same_result(lesion.load_result(result), expected)


def test_a_dead_worker_ends_the_run_and_torchrun_finishes_it(command, whole, start, tmp_path):
    expected, count = whole
    command, place = [*command, "--out", "out"], {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    shared = place | {"MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    first, second = (
        start(command, environment=shared | {"RANK": rank, "LOCAL_RANK": rank}, stop=stop)
        for rank, stop in (("0", None), ("1", (count // 4, signal.SIGKILL)))
    )
    status, said = first()
    assert (status, second()) == (2, (-9, ""))
    assert "Another process has died" in said

    launcher = ["torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    done = subprocess.run(
        [sys.executable, "-m", *launcher, "--master-port", free_port(), "-m", "lesion", *command],
        cwd=tmp_path,
        env=os.environ | place,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert (done.returncode, "resumed at" in done.stderr) == (0, True), done.stderr
    assert done.stdout.splitlines() == [expected.summary["finding"], "Report: out/report.html"]
    # The launcher gives each process one thread, which may round differently.
    assert_same_result(lesion.load_result(tmp_path / "out"), expected, tolerance=1e-4)
    assert not (tmp_path / "out.partial").exists()


def test_a_second_run_at_one_folder_is_refused_and_harms_nothing(command, start, tmp_path):
    with folder.claimed(tmp_path / "out") as partial:
        (partial / "mine").write_text("kept")
        for _ in range(2):  # The first refusal must leave the lock standing.
            status, said = start([*command, "--out", "out"])()
            assert (status, "Another run is writing to out" in said) == (2, True)
    assert [path.name for path in partial.iterdir()] == ["mine"]


@pytest.mark.parametrize("moves", [0, 3])
def test_a_kill_while_a_result_replaces_another_loses_neither(moves, start, tmp_path, request):
    old, new = (request.path.parents[1] / "fixtures" / "format-1" / name for name in ("sweep", "backups"))
    out = lesion.load_result(old).save(tmp_path / "out")
    assert start(None, save=(new, out, moves))()[0] == -9
    if moves:
        with pytest.raises(lesion.LesionError, match="not a saved result"):
            lesion.load_result(out)
    else:
        assert lesion.load_result(out).kind == "sweep"
    folder.check_destination(out, overwrite=True)
    assert lesion.load_result(out).kind == ("backups" if moves else "sweep")
    lesion.load_result(old).save(out, overwrite=True)
    assert {path.name for path in out.iterdir()} == {path.name for path in old.iterdir()} | {"report.html"}
    assert not (tmp_path / "out.partial").exists()
