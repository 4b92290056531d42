"""How often is a backup named in a small random network, where none was planted?

.venv/bin/python -m benchmarks.null
"""

from collections import Counter

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import lesion
from lesion.papers.planted import WORDS, key_prompts, word_tokenizer

NETWORKS = 20


def main() -> None:
    sizes = {"vocab_size": len(WORDS), "hidden_size": 96, "num_hidden_layers": 6, "num_attention_heads": 6}
    for family, own in (("gpt2", {}), ("llama", {"intermediate_size": 256})):
        for scale in (0.02, 0.2):
            verdicts: Counter[str] = Counter()
            for seed in range(NETWORKS):
                torch.manual_seed(seed)
                config = AutoConfig.for_model(
                    family, initializer_range=scale, bos_token_id=0, eos_token_id=0, **sizes, **own
                )
                model = lesion.wrap(AutoModelForCausalLM.from_config(config), word_tokenizer())
                summary = lesion.find_backups(
                    model, key_prompts(64, seed), primary="L2H0", seed=seed, progress=False
                ).summary
                verdicts[summary["knockout"]["verdict"] if summary["backups"] else "none named"] += 1
            print(f"{family}, weights of scale {scale}: {dict(verdicts)}", flush=True)


if __name__ == "__main__":
    main()
