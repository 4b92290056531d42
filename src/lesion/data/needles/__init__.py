"""Needle-in-a-haystack trials: the needles, the filler, and the prompts made from them."""
