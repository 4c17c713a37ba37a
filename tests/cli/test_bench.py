"""`strop bench`."""

import json
from importlib.resources import files

import pytest
from click.testing import CliRunner

from strop.cli import main

MODEL = next(str(path) for path in files("strop.demo").iterdir() if path.name.endswith(".onnx"))


@pytest.mark.parametrize(("options", "samples"), [([], 1), (["--train", "all", "--batch-size", "4"], 4)])
def test_the_kernels_share_the_time(options, samples):
    result = CliRunner().invoke(main, ["bench", MODEL, "--seconds", "0", "--json", *options], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert report["shapes"][0][0] == samples
    assert sum(kernel["share"] for kernel in report["kernels"]) == pytest.approx(1)
    assert any(kernel["of_arithmetic_limit"] > 0 and "Conv" in kernel["node"] for kernel in report["kernels"])
    assert any(kernel["node"].startswith("gradient of") for kernel in report["kernels"]) == bool(options)


def test_a_shape_for_no_input_is_refused():
    result = CliRunner().invoke(main, ["bench", MODEL, "--shape", "nothing=1,2"])
    assert (result.exit_code, "'nothing'" in result.output) == (1, True)
