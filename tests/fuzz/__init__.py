"""Feeds the kernels mutated input, and compares what comes out with plain references."""
