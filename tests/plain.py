"""Scores from an ordinary transformers pass."""

import torch

TOKENIZERS = ["openai-community/gpt2", "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct"]


@torch.no_grad()
def plain(model, prompt, answer):
    """log P(answer | prompt), with each tokenised by itself."""
    context, tokens = model.tokenizer.encode(prompt), model.tokenizer.encode(answer)
    logits = model.hf_model(torch.tensor([context + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0]
    return logits.log_softmax(-1)[range(len(tokens)), tokens].sum().item()
