"""The `strop` command: arguments in, progress and tables out."""

from strop.cli.commands import main
from strop.cli.convert import convert
from strop.cli.quantize import quantize

main.add_command(convert)
main.add_command(quantize)

__all__ = ["main"]
