"""The `strop` command: arguments in, progress and tables out."""

from strop.cli.bench import bench
from strop.cli.commands import main
from strop.cli.convert import convert
from strop.cli.pipeline import pipeline
from strop.cli.quantize import quantize
from strop.cli.run import run
from strop.cli.serve import serve
from strop.cli.train import evaluate, train

main.add_command(train)
main.add_command(evaluate)
main.add_command(run)
main.add_command(bench)
main.add_command(convert)
main.add_command(quantize)
main.add_command(pipeline)
main.add_command(serve)

__all__ = ["main"]
