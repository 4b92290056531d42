"""`lesion backups`: what takes over when the primaries are removed."""
