"""`lesion reproduce`: each paper's protocol, and the figures that it reports."""

PAPERS = ("backups", "pruning", "retrieval", "digits", "dictionaries", "spectrum")
