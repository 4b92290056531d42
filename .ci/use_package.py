"""Use an installed lesion from an empty folder, offline. Standard input lists the files that it must have."""

import html
import json
import os
import string
import subprocess
import sys
from pathlib import Path

import lesion
from lesion.papers.digits import SHIPPED, task
from lesion.papers.planted import key_prompts, planted_model, word_tokenizer

# A resampled primary still raises its flag, so only zeroing it wakes this backup.
MAIN_JOB = "audit planted --prompts prompts.json --circuit L2H0 --ablation zero"
BACKUP = "L4H1"


def command(words: str) -> None:
    program = Path(sys.executable).with_name("lesion")
    subprocess.run([program, *words.split()], check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})


def every_file_is_installed() -> None:
    package, names = Path(lesion.__file__).parent, sys.stdin.read().splitlines()
    assert package.is_relative_to(sys.prefix), f"lesion was imported from {package}"
    assert "py.typed" in names
    missing = [name for name in names if not (package / name).is_file()]
    assert not missing, f"The package lacks {missing}"


def the_main_job_writes_a_report() -> None:
    planted_model("L2H0", waking=[BACKUP]).save_pretrained("planted")
    word_tokenizer().save_pretrained("planted")
    Path("prompts.json").write_text(json.dumps(key_prompts(48)))
    command(f"{MAIN_JOB} --out result")
    summary, report = lesion.load_result("result").summary, Path("result/report.html")
    assert summary["missing"] == [BACKUP]
    page = report.read_text(encoding="utf-8")
    assert summary["finding"] in html.unescape(page)
    assert BACKUP in page
    assert "data:image/svg" in page
    report.unlink()
    command("report result")
    assert report.read_text(encoding="utf-8") == page


def a_built_in_task_runs() -> None:
    network, tokenizer = planted_model("L2H0"), word_tokenizer()
    tokenizer.add_tokens(list(string.ascii_letters))
    network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    result = lesion.sweep(lesion.wrap(network, tokenizer), task="agreement", units="mlps", progress=False)
    assert len(result.tables["scores"]) == network.config.n_layer


def the_digit_model_answers() -> None:
    prompt, answer = task.text(255, 16, 0)
    (reply,) = lesion.generate(lesion.load(SHIPPED), [prompt], max_new_tokens=2)
    assert reply == answer, reply


every_file_is_installed()
if "--files-only" not in sys.argv:
    the_main_job_writes_a_report()
    a_built_in_task_runs()
    the_digit_model_answers()
print("The installed package works.")
