"""From prompts to token ids, lined up with their counterfactuals and split for held-out checks."""
