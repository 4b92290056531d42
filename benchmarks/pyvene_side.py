"""pyvene's side of das_speed.py. It runs in an environment of its own, and prints a line after each round."""

import json
import sys
import time
from itertools import cycle, groupby, islice
from pathlib import Path

import pyvene
import torch
from transformers import AutoModelForCausalLM


def batches(pairs: list[dict], size: int) -> list[dict[str, torch.Tensor]]:
    """Of equal lengths, so that no token is padding."""

    def lengths(pair: dict) -> tuple[int, int]:
        return len(pair["base"]), len(pair["donor"])

    alike = [list(own) for _, own in groupby(sorted(pairs, key=lengths), lengths)]
    cut = (own[first : first + size] for own in alike for first in range(0, len(own), size))
    return [{key: torch.tensor([pair[key] for pair in own]) for key in own[0]} for own in cut]


def main(path: str, rate: str, size: str) -> None:
    job, network = (
        json.loads(Path(path).read_text()),
        AutoModelForCausalLM.from_pretrained("openai-community/gpt2"),
    )
    torch.manual_seed(0)
    start, spent = time.perf_counter(), 0.0
    site = pyvene.RepresentationConfig(job["layer"], "block_output", "pos", 1, low_rank_dimension=1)
    model = pyvene.IntervenableModel(
        pyvene.IntervenableConfig([site], pyvene.LowRankRotatedSpaceIntervention), network
    )
    model.disable_model_gradients()
    # Only the last token's logits are wanted, and pyvene passes no `logits_to_keep` on.
    network.lm_head.register_forward_pre_hook(lambda _, given: (given[0][:, -1:],))
    optimiser = torch.optim.Adam(model.get_trainable_parameters(), float(rate))

    def log_odds(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        places = tuple([[[batch[key].shape[1] - 1]] * len(batch[key])] for key in ("donor", "base"))
        _, output = model(
            {"input_ids": batch["base"]}, [{"input_ids": batch["donor"]}], {"sources->base": places}
        )
        return output.logits[:, -1].gather(1, batch["answers"]).diff()[:, 0]

    training, testing = batches(job["training"], int(size)), batches(job["testing"], 64)
    order = cycle(training[index] for index in torch.randperm(len(training)))
    for step in range(job["every"], job["steps"] + 1, job["every"]):
        for batch in islice(order, job["every"]):
            optimiser.zero_grad()
            torch.nn.functional.softplus(-log_odds(batch)).mean().backward()
            optimiser.step()
        spent += time.perf_counter() - start
        with torch.no_grad():
            accuracy = torch.cat([log_odds(batch) > 0 for batch in testing]).float().mean().item()
        print(json.dumps({"steps": step, "seconds": spent, "accuracy": accuracy}), flush=True)
        start = time.perf_counter()


if __name__ == "__main__":
    main(*sys.argv[1:])
