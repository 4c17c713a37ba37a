"""Strop runs and fine-tunes deployed neural-network files."""
