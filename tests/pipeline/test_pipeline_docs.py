"""The examples in the pages on tensors and pipelines run as they are written."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from strop.cli import main

DOCS = Path(__file__).resolve().parents[2] / "docs"


def blocks(page, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(encoding="utf-8"), re.M | re.S))


@pytest.mark.parametrize("page", ["tensors.md", "pipelines.md"])
def test_python_examples(page):
    code = blocks(page, "python")
    assert "assert" in code
    exec(code, {})


def test_shell_examples():
    for line in blocks("pipelines.md", "sh").splitlines():
        result = CliRunner().invoke(main, shlex.split(line)[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert result.output.count('"sink"') == 2
