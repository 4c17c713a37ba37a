"""Operator logic that more than one format needs."""
