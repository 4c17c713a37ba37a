"""Each tutorial runs from top to bottom in an empty folder."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from strop.cli import main

PAGES = Path(__file__).resolve().parents[2] / "docs" / "tutorials"


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("images.md", r"photo\.jpg\n +0\.\d+  \w+"),
        ("sensors.md", r"line 2 of today\.csv\n.*walking\nline 34 of today\.csv\n.*cycling"),
        ("text.md", r"study\n.*heating\nskip this song\n.*music"),
    ],
)
def test_tutorial(tmp_path, monkeypatch, page, printed):
    monkeypatch.chdir(tmp_path)
    output, names = "", {}
    for language, block in re.findall(r"^```(python|sh)\n(.*?)^```", (PAGES / page).read_text("utf-8"), re.M | re.S):
        if language == "python":
            exec(block, names)
            continue
        for program, *arguments in map(shlex.split, block.splitlines()):
            result = CliRunner().invoke(main, arguments, catch_exceptions=False)
            assert (program, result.exit_code) == ("strop", 0), result.output
            output += result.stdout
    assert re.search(printed, output), output
