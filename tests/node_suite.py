"""ONNX's own node tests. `python tests/node_suite.py BACKEND [PATTERN]` prints the counts, and each case that fails."""

import re
import sys
import warnings
from collections import Counter
from functools import cache

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

from strop import StropError, onnx_backend

NUMERIC = {
    getattr(TensorProto, name)
    for name in [
        "BOOL",
        "FLOAT16",
        "FLOAT",
        "DOUBLE",
        "INT8",
        "INT16",
        "INT32",
        "INT64",
        "UINT8",
        "UINT16",
        "UINT32",
        "UINT64",
    ]
}
# Their expected values come from one particular random generator.
RANDOM = re.compile(r"test_(bernoulli|training_dropout(?!_zero_ratio))")


@cache
def all_cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def is_numeric(case):
    """Whether all inputs and outputs are tensors of NumPy's own real types."""
    graph = case.model.graph
    return all(each.type.tensor_type.elem_type in NUMERIC for each in (*graph.input, *graph.output))


def _plain(x):
    return numpy_helper.to_array(x) if isinstance(x, TensorProto) else x if isinstance(x, list) else np.asarray(x)


def _require_equal(result, expected, case):
    if isinstance(expected, list):
        assert len(result) == len(expected)
        for pair in zip(result, expected, strict=True):
            _require_equal(*pair, case)
        return
    if expected.dtype.kind in "OU":
        assert result.tolist() == expected.tolist()
        return
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape), (result.dtype, result.shape)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(result, expected)
    else:  # ONNX's own runner allows bfloat16 two steps
        rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(result.astype(float), expected.astype(float), rtol, case.atol)


def judge(case, backend):
    """One of native, host, refused, random and wrong; and why, if it failed. A crash is raised."""
    try:
        prepared = onnx_backend.prepare(case.model, backend=backend, threads=1)
        for inputs, outputs in case.data_sets:
            for result, expected in zip(prepared.run([*map(_plain, inputs)]), outputs, strict=True):
                _require_equal(result, _plain(expected), case)
    except StropError as error:
        return "refused", str(error)
    except AssertionError as error:
        return "random" if RANDOM.match(case.name) else "wrong", " ".join(str(error).split())
    return "host" if prepared.model.network.file.host_calls() else "native", ""


def main(backend, pattern=""):
    counts = {True: Counter(), False: Counter()}
    for case in (each for each in all_cases() if re.search(pattern, each.name)):
        try:
            verdict, reason = judge(case, backend)
        except Exception as error:
            verdict, reason = "crashed", repr(error)
        counts[is_numeric(case)][verdict] += 1
        if reason:
            print(verdict, case.name, reason[:300], flush=True)
    for numeric, count in counts.items():
        total, passed = max(count.total(), 1), count["native"] + count["host"]
        print(f"{'Numeric' if numeric else 'Other'} cases on {backend}: {passed} of {total} pass", end=" ")
        print(f"({passed / total:.1%}), {count['native'] / total:.1%} with no host call. {dict(count)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
