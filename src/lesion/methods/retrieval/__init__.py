"""`lesion retrieval`: the heads that write an answer from the context."""
