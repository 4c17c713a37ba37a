"""Strop beside its peers, on the same functions, inputs and threads. Run `python -m benchmarks --help`."""
