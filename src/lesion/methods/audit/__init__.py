"""`lesion audit`: every check of a claimed circuit, as one verdict."""
