"""The formula of each elementwise function, written once for every backend that generates code."""
