import json
import shlex

import pandas as pd
import pytest

import lesion
from lesion.report.repeat import command
from tests import circuits


@pytest.fixture
def audit(cli, tmp_path):
    model = circuits.network()
    model.hf_model.save_pretrained(tmp_path / "model")
    model.tokenizer.save_pretrained(tmp_path / "model")
    pd.DataFrame(circuits.prompts()).to_csv(tmp_path / "prompts.csv", index=False)
    (tmp_path / "text.txt").write_text("\n".join(circuits.TEXT))
    return lambda *flags: cli("audit", "model", "--prompts", "prompts.csv", "--text", "text.txt", *flags)


def test_strict_exits_1_on_a_failure_and_still_writes_the_result(audit):
    status, out, _ = audit("--circuit", "L1H0", "--strict", "--skip", "robust", "--out", "failed")
    assert status == 1
    assert "complete     fail          Without the whole circuit, L3H1 takes over" in out
    assert lesion.load_result("failed").summary["missing"] == ["L3H1"]
    assert audit("--circuit", "L1H0", "--skip", "robust,minimal,specific")[0] == 0
    status, out, _ = audit("--circuit", "L1H0", "--circuit", "3.1", "--strict", "--json")
    assert (status, set(json.loads(out)["checks"].values())) == (0, {"pass"})


@pytest.mark.parametrize(
    "flags", [["--circuit", "my, circuit.txt", "--thresholds", "sufficient=0.9:1.1"], ["--max-units", "2"]]
)
def test_the_reports_command_repeats_it(audit, cli, tmp_path, flags):
    (tmp_path / "my, circuit.txt").write_text("copier: L1H0\nbackup: L3H1\n")
    assert audit(*flags, "--skip", "robust,minimal,specific,complete", "--out", "first")[0] == 0
    first = lesion.load_result("first")
    assert cli(*shlex.split(command(first))[1:], "--out", "second")[0] == 0
    second = lesion.load_result("second")
    assert (second.summary, second.settings) == (first.summary, first.settings)
    assert first.summary["circuit"] == ["L1H0", "L3H1"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--circuit", "L9X"], "'L9X' is not a head"),
        (["--thresholds", "necessary"], "threshold of necessary"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_loaded(cli, flags, message):
    status, _, error = cli("audit", "no/such-model", "--task", "ioi", *flags)
    assert status == 2
    assert message in error
