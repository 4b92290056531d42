import gc
from importlib import import_module
from unittest import mock

import pytest
from huggingface_hub import constants

import lesion
from lesion.cli import main
from lesion.engine.loading import placement
from lesion.papers.planted import key_prompts, planted_model, word_tokenizer
from tests import tiny
from tests.report import drawing


def pytest_addoption(parser):
    parser.addoption(
        "--device", default="cpu", help="Where the tiny models run: cpu, cuda, mps or simulated."
    )
    parser.addoption("--split", action="store_true", help="Put their later layers on a second device.")


def pytest_configure(config):
    tiny.DEVICE, tiny.SPLIT = config.getoption("--device"), config.getoption("--split")
    if tiny.DEVICE == "simulated":
        import_module("tests.simulated")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keep the text that test models sample out of the user's cache."""
    constants.HF_ASSETS_CACHE = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _loads_on_the_cpu():
    """Most tests compare a loaded model with tensors on the host. `test_devices` undoes this."""
    with mock.patch.object(placement, "best_device", return_value="cpu"):
        yield


@pytest.fixture(autouse=True)
def _cheap_figures(request, monkeypatch):
    """The tests of the report look at images. The others only need each figure to be built."""
    if request.path.parent.name != "report":
        drawing.figures_as_text(monkeypatch)


@pytest.fixture(scope="session")
def gpt2():
    return lesion.load("openai-community/gpt2")


@pytest.fixture(scope="session")
def planted():
    """The primary is L2H0, and its backups are L0H3 and L4H1."""
    network = planted_model("L2H0", waking=["L4H1"], relaying=["L0H3"], helpers=["L5H2"], whisperers=["L5H5"])
    return lesion.wrap(network, word_tokenizer())


@pytest.fixture(scope="session")
def planted_folder(planted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "planted"
    planted.hf_model.save_pretrained(folder)
    planted.tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def result(planted):
    return lesion.find_backups(planted, key_prompts(48), progress=False)


@pytest.fixture(scope="session")
def swept(planted):
    return lesion.sweep(
        planted, key_prompts(12), units="neurons", at="-2,-1", ablation="resample", progress=False
    )


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run the command line in an empty folder. Gives (exit status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return stopped.value.code, *capsys.readouterr()

    return run


def pytest_collection_finish():
    """Each full garbage collection would otherwise walk all that torch and transformers made on import."""
    gc.freeze()
