"""Random draws tied to rows, intervals, and matched controls."""
