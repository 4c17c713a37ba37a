"""A module for each library, imported only in that library's own process.

Each has `trainer(job)`, `predictor(job)` or both. They load the model and return the call to be timed, which takes no
arguments and gives the loss, or the outputs in the file's order.
"""
