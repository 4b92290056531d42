"""`lesion reproduce`. Each paper is a module with `PAPER`, `measure`, `claims` and `checks`."""
