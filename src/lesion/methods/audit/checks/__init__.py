"""The checks. Each is a function from an `Audit` to a `Check`."""
