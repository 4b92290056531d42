"""The fast forward pass: edits, hooks, the activation cache, and the loop over batches."""
