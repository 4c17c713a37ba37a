"""The `strop` command: arguments in, progress and tables out."""

from strop.cli.commands import main
from strop.cli.convert import convert

main.add_command(convert)

__all__ = ["main"]
