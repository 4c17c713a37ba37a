"""Products at sizes that need blocking and packing, and the quicker methods: Winograd's and the dot products."""

import numpy as np
import pytest

from strop.backends import create_backend
from strop.backends.cpu.plan import is_guard
from strop.backends.cpu.targets import usable_targets
from strop.compiler.backend import Program
from strop.compiler.steps import HostCall, Kernel
from strop.graph import ops
from strop.graph.core import Graph, Variable, trace
from strop.graph.gradient import value_and_gradients
from strop.graph.quantization import Requantize
from strop.graph.types import INT32, type_of
from strop.graph.window import sliding_window

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def compiled(function, arrays, precision="auto", backend="cpu", threads=2):
    graph = trace(function, map(type_of, arrays))
    return create_backend(backend, threads, precision).compile(Program(graph))


def steps(executable):
    return [inner for step in executable.plan.main.steps for inner in step.walk()]


def relative_errors(function, arrays, executable):
    wide = [x.astype(np.float64) for x in arrays]
    exact = compiled(function, wide, backend="reference")(*wide)
    return [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(executable(*arrays), exact, strict=True)]


def with_adjoints(layer):
    def function(x, w, upstream):
        y = layer(x, w)
        return [y, *value_and_gradients(ops.sum(y * upstream), [x, w])[1]]

    return function


def layer_arrays(layer, x, w):
    return [x, w, normal(*trace(layer, map(type_of, (x, w))).outputs[0].shape)]


@pytest.fixture(params=[target.name for target in usable_targets()])
def each_target(request, monkeypatch):
    monkeypatch.setenv("STROP_TARGET", request.param)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(67, 2304, 83), (1, 1500, 333), (300, 40, 1030), (5, 9000, 7)])
def test_large_matrix_products(each_target, rows, depth, columns):
    arrays = layer_arrays(ops.matmul, normal(rows, depth), normal(depth, columns))
    function = with_adjoints(ops.matmul)
    assert max(relative_errors(function, arrays, compiled(function, arrays))) < 2e-6


@pytest.mark.parametrize(
    ("size", "strides", "padding"),
    [
        ((3, 3), (2, 2), [(1, 1), (0, 1)]),
        ((1, 1), (2, 2), None),
        ((5, 2), (2, 3), [(4, 2), (1, 0)]),
        ((7,), (4,), [(3, 3)]),
    ],
)
def test_strided_adjoints_of_wide_layers(size, strides, padding):
    def layer(x, w):
        return ops.conv(x, w, sliding_window(size, strides, None, padding))

    function, arrays = (
        with_adjoints(layer),
        layer_arrays(layer, normal(2, *(10, 13)[: len(size)], 5), normal(*size, 5, 200)),
    )
    executable = compiled(function, arrays)
    multiplied = sum(cost.products for cost in executable.profile(*arrays, runs=1))
    assert multiplied < 3.4 * arrays[1].size * arrays[2].size / 200
    assert max(relative_errors(function, arrays, executable)) < 2e-6


@pytest.mark.parametrize(("shape", "axis"), [((1 << 18, 16), 0), ((1 << 18, 200), 0), ((2, 1 << 22), 1)])
def test_long_sums_do_not_drift(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    (total,) = compiled(lambda x: ops.sum(x, axis), [x])(x)
    np.testing.assert_allclose(total, float(x[0, 0]) * shape[axis], rtol=1e-4)


WINOGRAD = {
    "3x3": ((2, 20, 24, 64), (3, 3, 64, 64), {"padding": [(1, 1), (1, 1)]}),
    "ragged": ((3, 15, 22, 56), (3, 3, 56, 72), {"padding": [(0, 1), (2, 0)]}),
    "dilated": ((1, 31, 33, 64), (3, 3, 64, 48), {"dilations": [2, 4], "padding": [(2, 2), (4, 4)]}),
    "5x5": ((2, 18, 20, 48), (5, 5, 48, 64), {"padding": [(2, 2), (2, 2)]}),
    "in bands": ((8, 32, 32, 64), (3, 3, 64, 64), {"padding": [(1, 1), (1, 1)]}),
    "one axis": ((4, 200, 128), (3, 128, 128), {"padding": [(1, 1)]}),
    "1x3": ((2, 12, 40, 128), (1, 3, 128, 128), {}),
}


def convolution(name):
    data, filters, settings = WINOGRAD[name]
    window = sliding_window(filters[:-2], **settings)
    return (lambda x, w: ops.conv(x, w, window)), normal(*data), normal(*filters)


@pytest.mark.parametrize("name", WINOGRAD)
def test_auto_stays_within_its_bound(name):
    layer, x, w = convolution(name)
    # Activations after a ReLU have a large mean, which is the hard case for the method.
    function, arrays = with_adjoints(layer), layer_arrays(layer, np.maximum(x, 0) + 1, w)
    executable = compiled(function, arrays)
    assert sum(map(is_guard, steps(executable))) == 3
    assert max(relative_errors(function, arrays, executable)) < 1e-5


def test_winograd_on_each_processor(each_target):
    layer, *arrays = convolution("ragged")
    assert max(relative_errors(layer, arrays, compiled(layer, arrays))) < 1e-5


@pytest.mark.parametrize(("data", "filters"), [(1e36, 1e-3), (1e-30, 1), (1e-15, 1e-15), (1e18, 1e18)])
def test_auto_stays_within_its_bound_at_extreme_scales(data, filters):
    layer, x, w = convolution("3x3")
    arrays = [x * np.float32(data), w * np.float32(filters)]
    assert max(relative_errors(layer, arrays, compiled(layer, arrays))) < 1e-5


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan, 3e38])
def test_auto_keeps_infinities_and_nan_where_float32_has_them(special):
    layer, x, w = convolution("3x3")
    auto, plain = (compiled(lambda x, w: ops.relu(layer(x, w)), [x, w], each) for each in ("auto", "float32"))
    assert not any(map(is_guard, steps(plain)))
    (before,) = auto(x, w)
    spoilt = x.copy()
    spoilt[1, 9, 9, 3] = special
    np.testing.assert_array_equal(auto(spoilt, w)[0], plain(spoilt, w)[0])
    np.testing.assert_array_equal(auto(x, w)[0], before)


def test_a_run_that_is_made_again_updates_variables_once():
    layer, x, w = convolution("3x3")
    x[0, 0, 0, 0] = np.inf
    calls = Variable("calls", np.zeros(4, np.float32))
    graph = trace(lambda x, w: [layer(x, w), calls.value + 1], map(type_of, (x, w)))
    create_backend("cpu", 2).compile(Program(Graph(graph.inputs, graph.outputs), (calls,)))(x, w)
    assert calls.read().tolist() == [1] * 4


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return RANDOM.integers(limits.min, limits.max, shape, dtype, endpoint=True)


INTEGER_LAYERS = {
    "dense": (ops.matmul, (9, 301), (301, 37)),
    "one column": (ops.matmul, (3, 70), (70, 1)),
    "stacked": (ops.matmul, (2, 5, 18), (2, 18, 20)),
    "padded": (
        lambda x, w: ops.conv(x, w, sliding_window((3, 3), (2, 1), None, [(1, 1), (0, 2)])),
        (2, 9, 8, 22),
        (3, 3, 22, 24),
    ),
    "one word": (ops.matmul, (3, 4), (4, 20)),
    "stem": (ops.conv, (1, 9, 9, 3), (3, 3, 3, 16)),
    "grouped": (lambda x, w: ops.conv(x, w, groups=2), (1, 6, 6, 16), (1, 1, 8, 40)),
    "depthwise": (lambda x, w: ops.conv(x, w, groups=24), (1, 7, 7, 24), (3, 3, 1, 24)),
}


@pytest.mark.parametrize(
    ("left", "right", "zeros"), [("i1", "i1", (-7, 0)), ("u1", "u1", (3, 140)), ("i2", "i1", (0, 0))]
)
def test_integer_products_are_exact(each_target, left, right, zeros):
    def function(*operands):
        centred = [x.astype(INT32) - zeros[at % 2] for at, x in enumerate(operands)]
        return [layer(*centred[2 * at : 2 * at + 2]) for at, (layer, _, _) in enumerate(INTEGER_LAYERS.values())]

    arrays = [x for _, a, b in INTEGER_LAYERS.values() for x in (codes(left, *a), codes(right, *b))]
    executable = compiled(function, arrays)
    assert not any(isinstance(step, HostCall) for step in steps(executable))
    used = {term.op for step in steps(executable) if isinstance(step, Kernel) for term in step.nest.terms}
    assert bool(used & set(executable.plan.target.dots)) or not executable.plan.target.is_x86
    expected = compiled(function, arrays, backend="reference")(*arrays)
    for name, a, b in zip(INTEGER_LAYERS, executable(*arrays), expected, strict=True):
        np.testing.assert_array_equal(a, b, err_msg=name)


@pytest.mark.parametrize("floor", [None, -5, -6])
def test_requantising_is_exact(each_target, floor):
    multipliers = np.array([1 << 30, (1 << 31) - 1, *RANDOM.integers(1 << 30, 1 << 31, 19)], np.int32)

    def function(total):
        for multiplier in (multipliers, multipliers[0]):
            codes = (
                Requantize(twice=True)(total, ops.constant(multiplier), ops.constant(31 + np.arange(21), INT32)) + -5
            )
            yield codes if floor is None else ops.maximum(codes, floor)

    total = codes(np.int32, 600, 21) >> RANDOM.integers(1, 31, (600, 21), np.int32)
    actual, expected = (
        compiled(lambda x: list(function(x)), [total], backend=each)(total) for each in ("cpu", "reference")
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", ["dense", "padded", "stem"])
def test_bfloat16_keeps_about_three_digits(name):
    layer, a, b = INTEGER_LAYERS[name]
    function, arrays = with_adjoints(layer), layer_arrays(layer, normal(*a), normal(*b))
    executable = compiled(function, arrays, "bfloat16")
    errors = relative_errors(function, arrays, executable)
    assert max(errors) < 5e-3
    assert (errors[0] > 1e-4) == ("dot_bf16" in executable.plan.target.dots)
