import errno
import json
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
from huggingface_hub import constants

import lesion
from lesion.papers.planted import key_prompts, word_tokenizer
from lesion.report.repeat import command
from tests import tiny
from tests.dictionaries import samples
from tests.dictionaries.samples import no_report

MARKER = "zanzibar"
SMALL = ["--length", "16", "--tokens", "600", "--eval-windows", "8"]


@pytest.fixture
def inputs(cli):
    tokenizer = word_tokenizer()
    tokenizer.add_tokens([MARKER])
    for part in (tiny.network("gpt2"), tokenizer):
        part.save_pretrained("model")
    Path("home.txt").write_text("\n".join(samples.HOME))
    pd.DataFrame({"body": [text.replace("w9", MARKER) for text in samples.AWAY]}).to_csv("my text.csv")
    samples.saved(samples.random("2.resid_pre"), Path("given"))
    return ["--text", "my text.csv", "--text-column", "body", *SMALL]


def holds_marker(folder):
    return {path.name for path in Path(folder).rglob("*.*") if MARKER.encode() in path.read_bytes()}


def test_train_adapt_and_sweep_each_repeat_and_keep_text_out(cli, inputs):
    pd.DataFrame(key_prompts(4)).to_csv("prompts.csv", index=False)
    adapt = ["adapt", "model", "--dictionary", "0", *inputs, "--reference", "home.txt", "--method", "ridge"]
    runs = [
        ["train-dictionary", "model", "--site", "2.resid_pre", "--features", "24", *inputs],
        adapt,
        ["sweep", "model", "--prompts", "prompts.csv", "--units", "features", "--dictionary", "1/dictionary"],
    ]
    for number, arguments in enumerate(runs):
        status, out, _ = cli(*arguments, "--no-text", "--json", "--out", number)
        result = lesion.load_result(str(number))
        assert (status, json.loads(out)) == (0, result.summary)
        assert not holds_marker(str(number))
        with no_report():
            assert cli(*shlex.split(command(result))[1:], "--out", f"again{number}")[0] == 0
        assert Path(f"{number}/result.json").read_text() == Path(f"again{number}/result.json").read_text()
    assert cli(*adapt, "--out", "open")[0] == 0
    assert {"report.html", "text.csv"} <= holds_marker("open")

    status, _, err = cli(*adapt, "--out", "0", "--overwrite")
    assert (status, "its own input" in err, "Loading" in err) == (2, True, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["adapt", "--dictionary", "absent"], "'absent' does not exist"),
        (["adapt", "--dictionary", "model"], "holds no dictionary"),
        (["adapt", "--dictionary", "given", "--site", "1.mlp_out"], "is for the site 2.resid_pre"),
        (["adapt", "--dictionary", "given", "--reference", "absent.txt"], "absent.txt does not exist"),
        (["train-dictionary", "--site", "six"], "'six' is not a site"),
        (["train-dictionary", "--init", "given", "--boost", "given"], "either --init or --boost"),
    ],
)
def test_bad_input_exits_2_before_the_model_is_loaded(cli, inputs, arguments, message):
    status, out, err = cli(arguments[0], "model", *inputs, *arguments[1:])
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize("change", ["config", "damage"])
@no_report()
def test_stale_or_damaged_training_is_done_again(cli, inputs, monkeypatch, change):
    def stop(*_):
        raise KeyboardInterrupt

    arguments = ["train-dictionary", "model", "--site", "1.resid_pre", *inputs, "--out"]
    with monkeypatch.context() as patch:
        patch.setattr("lesion.results.storage.write", stop)
        said = cli(*arguments, "resumed")[2]
    (folder,) = (
        own for own in Path(constants.HF_ASSETS_CACHE).glob("lesion/training/*/") if str(own) in said
    )
    if change == "damage":
        (folder / "state.safetensors").write_bytes(b"")
    else:
        config = Path("model/config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"layer_norm_epsilon": 0.5}))
    assert cli(*arguments, "resumed")[0] == 0
    shutil.rmtree(folder, ignore_errors=True)
    assert cli(*arguments, "fresh")[0] == 0
    assert lesion.load_result("resumed").summary == lesion.load_result("fresh").summary


@no_report()
def test_training_is_kept_until_its_result_is_saved(cli, inputs, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def states():
        return set(Path(constants.HF_ASSETS_CACHE).glob("lesion/training/*/state.safetensors"))

    arguments, others = ["train-dictionary", "model", "--site", "1.resid_pre", *inputs], states()
    with monkeypatch.context() as patch:
        patch.setattr("lesion.results.storage.write", full)
        assert cli(*arguments)[0] == 2
    assert len(states() - others) == 1
    monkeypatch.delattr("lesion.dictionaries.training.Trainer.advance")
    assert cli(*arguments)[0] == 0
    assert states() == others
