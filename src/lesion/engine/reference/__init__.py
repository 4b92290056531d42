"""The plain twin: ordinary forward passes that the fast path must agree with."""
