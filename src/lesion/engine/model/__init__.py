"""A Hugging Face model and its anatomy: where its heads, MLPs and residual stream are."""
