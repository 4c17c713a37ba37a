"""The `Backend` interface, and passes over graphs, one a file."""
