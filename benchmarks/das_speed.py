"""DAS on GPT-2, beside pyvene's: held-out interchange accuracy against time. See `make bench-das`.

.venv/bin/python benchmarks/das_speed.py PEER_PYTHON [RATE ...]

Both train one direction after layer 8, at the last token, on the same 256 IOI pairs. Loading the model and
measuring the accuracy are not timed. Our time includes reading the activations and the passes that are kept.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import lesion
from lesion.data.prompts.sources import PromptSet, task_prompts
from lesion.engine.forward.runner import running
from lesion.methods.common.dataset import read_dataset
from lesion.methods.directions import fitting
from lesion.methods.directions.classes import read_classes
from lesion.methods.directions.options import DirectionOptions
from lesion.methods.directions.swaps import Pairing
from lesion.units import Kind, Target

LAYER, PAIRS, PEER_STEPS, EVERY = 8, 256, 96, 16


def main(python: str, *rates: str) -> None:
    model = lesion.load("openai-community/gpt2")
    drawn = (task_prompts("ioi", seed, model.tokenizer.encode).prompts for seed in range(4))
    options = DirectionOptions(
        PromptSet([prompt for own in drawn for prompt in own]), target="order", bos=True
    )
    classes = read_classes(read_dataset(model, options, labels=["order"]), options)
    site = Target(LAYER, Kind.RESID_POST, at=(-1,))
    with running(model) as runner:
        sides = [
            Pairing(runner, classes).drawn(held=held, fewest=PAIRS, most=PAIRS) for held in (False, True)
        ]
        training, testing = sides
        (every,) = fitting.read_values(runner, classes, [site], np.arange(len(classes.texts)))
    for steps in (0, 16, 32, 64):
        start = time.perf_counter()
        with running(model) as runner:
            (values,) = fitting.read_values(runner, classes, [site], classes.side(held=False))
            basis, seconds = values.fit("das", 1, training, steps), time.perf_counter() - start
            swapped = values.moved(testing, [every.differences(testing) @ basis @ basis.T])
        print(f"lesion, {steps} steps: {swapped.correct.mean():.1%} after {seconds:.1f} s", flush=True)
    job = {"layer": LAYER, "steps": PEER_STEPS, "every": EVERY}
    for name, swaps in (("training", training), ("testing", testing)):
        job[name] = [
            {
                "base": e.context,
                "donor": classes.texts[donor].context,
                "answers": e.wrong_answers[0] + e.answers[0],
            }
            for e, donor in zip(swaps.examples, swaps.donors, strict=True)
        ]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "job.json").write_text(json.dumps(job))
        for rate in rates or ("0.001", "0.003", "0.01"):
            command = [python, Path(__file__).with_name("pyvene_side.py"), path, rate, "16"]
            lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
            rounds = (json.loads(line) for line in lines if line.startswith("{"))
            print(
                f"pyvene, rate {rate}:",
                ", ".join(f"{x['accuracy']:.1%} after {x['seconds']:.0f} s" for x in rounds),
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
