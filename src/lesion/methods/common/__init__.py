"""What the methods share: options, prompts, the evaluator, screening and controls."""
