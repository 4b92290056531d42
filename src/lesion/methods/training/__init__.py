"""Train an SAE or a transcoder."""
