"""The `strop` command: arguments in, progress and tables out."""

from strop.cli.commands import main

__all__ = ["main"]
