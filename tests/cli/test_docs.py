"""The examples in the user's pages run as they are written."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from strop.cli import main
from strop.formats.onnx.registry import find_rule

ROOT = Path(__file__).resolve().parents[2]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)


@pytest.fixture(autouse=True)
def example_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks("docs/training.md", "python")[0], {})


@pytest.mark.parametrize("page", ["README.md", "docs/migrating.md", "docs/training.md", "docs/quantization.md"])
def test_python_examples(page):
    exec("\n".join(blocks(page, "python")), {})
    assert Path("tuned.onnx").exists()


def test_contributing():
    exec("\n".join(blocks("docs/contributing.md", "python")), {})
    assert find_rule("example", "Squareplus", 1)


def test_converting():
    exec("\n".join(blocks("docs/convert.md", "python")), {})
    assert Path("converted.onnx").exists()


@pytest.mark.parametrize("page", ["docs/commands.md", "docs/quantization.md"])
def test_shell_examples(page):
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line)
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert (program, result.exit_code) == ("strop", 0), result.output
