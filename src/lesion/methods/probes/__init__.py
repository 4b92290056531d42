"""Probes with causal tests: is a quantity decodable, does the answer depend on it, and by which route?"""
