"""The Koopman spectrum of a layer, with error bars (Dhor and Chen, arXiv 2608.10172)."""
