"""Run, capture and generate under edits, from Python. These take and give torch tensors."""
