"""Loaded models: checking a call, finding its samples, and keeping its compiled program."""
