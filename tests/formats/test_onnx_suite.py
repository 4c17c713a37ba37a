"""ONNX's own node tests: all of them on `reference`, and a seeded sample on `cpu`."""

import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from node_suite import all_cases, is_numeric, judge
from onnx_models import ints, node, normal

from strop import StropError, onnx_backend

# The cases whose expected values Strop does not match. docs/onnx.md says why.
DISPUTED = {
    "test_attention_4d_causal_fp16_expanded",
    "test_dft_inverse",
    "test_dft_inverse_opset19",
}


def test_the_whole_suite_on_reference():
    verdicts = {case.name: judge(case, "reference")[0] for case in all_cases()}
    assert {name for name, verdict in verdicts.items() if verdict == "wrong"} <= DISPUTED
    counts = Counter(verdicts[case.name] for case in all_cases() if is_numeric(case))
    assert counts["native"] + counts["host"] >= 0.99 * counts.total()
    assert counts["native"] >= 0.95 * counts.total()


def test_a_sample_on_cpu():
    for case in random.Random(0).sample([each for each in all_cases() if each.name not in DISPUTED], 40):
        assert judge(case, "cpu")[0] == judge(case, "reference")[0], case.name


def test_the_backend_runs_one_node():
    x = normal(2, 3)
    results = onnx_backend.run_node(node("TopK", "x k", "best at"), [x, ints(1)], backend="reference")
    np.testing.assert_array_equal(results["at"][:, 0], x.argmax(1))
    with pytest.raises(StropError, match="device 'CUDA'"):
        onnx_backend.run_node(node("Relu", "x", "y"), [x], "CUDA")


def test_the_example_in_the_docs():
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.S)
    exec(example, {})
