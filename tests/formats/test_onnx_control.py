"""Branches, loops, functions, shapes that depend on data, and half floats, as a user meets them."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import parser
from onnx_models import assert_close, make_model, node, normal, run_onnxruntime, write

import strop
from strop.cli import main
from strop.graph.types import type_of

HEADER = '<ir_version: 10, opset_import: ["": 18, "local": 1]>\n'
LOCAL = '<domain: "local", opset_import: ["": 18, "local": 1]>\n'
STORED = "<float[3,3] w = {0.1, -0.2, 0.3, 0.5, 0.4, -0.6, 0.2, 0.9, -0.1}, int64 four = {4}, int64 one = {1}, \
int64 zero = {0}, bool yes = {1}, float small = {0.0}, float large = {40.0}, int64[1] first = {0}>"

BODIES = {
    "branch": """total = ReduceSum<keepdims = 0>(x) up = Greater(total, small)
        y = If(up) <then_branch = a () => (float[N,3] p) { p = MatMul(x, w) },
                    else_branch = b () => (float[N,3] q) { r = Tanh(x) q = MatMul(r, w) }>""",
    "counted loop": """y = Loop(four, yes, x) <body = step (int64 i, bool go, float[N,3] h) => (bool on, float[N,3] g) {
        on = Identity(go) p = MatMul(h, w) g = Tanh(p) }>""",
    "loop that counts for itself": """n, y = Loop(, yes, zero, x)
        <body = step (int64 i, bool go, int64 k, float[N,3] h) => (bool on, int64 j, float[N,3] g) {
        j = Add(k, one) on = Less(j, four) p = MatMul(h, w) g = Tanh(p) }>""",
    "loop that grows a sequence": """none = SequenceEmpty() all = Loop(four, yes, none)
        <body = step (int64 i, bool go, seq(float[N,3]) s) => (bool on, seq(float[N,3]) t) {
        on = Identity(go) f = Cast<to = 1>(i) p = MatMul(x, w) q = Mul(p, f) t = SequenceInsert(s, q) }>
        stack = ConcatFromSequence<axis = 0, new_axis = 1>(all) y = ReduceMean<keepdims = 0>(stack, first)""",
    "function": "y = local.Layer<slope = 0.3>(x, w)",
    "branches of two shapes": """total = ReduceSum<keepdims = 0>(x) up = Greater(total, small)
        y = If(up) <then_branch = a () => (float[N,3] p) { p = Concat<axis = 0>(x, x) },
                    else_branch = b () => (float[N,3] q) { q = Neg(x) }>""",
    "while loop": """y = Loop(, yes, x) <body = step (int64 i, bool go, float[N,3] h) => (bool on, float[N,3] g) {
        g = Add(h, h) size = ReduceL1<keepdims = 0>(g) on = Less(size, large) }>""",
    "while loop that stacks": """last, all = Loop(, yes, x)
        <body = step (int64 i, bool go, float[N,3] h) => (bool on, float[N,3] g, float[3] row) {
        g = Add(h, h) size = ReduceL1<keepdims = 0>(g) on = Less(size, large) row = Gather(g, zero) }>
        y = Identity(all)""",
    "rows chosen by data": """column = Gather<axis = 1>(x, zero) up = Greater(column, small) at = NonZero(up)
        flat = Squeeze(at, first) rows = Gather(x, flat) y = MatMul(rows, w)""",
}
TRAINABLE = list(BODIES)[:5]
LAYER = "Layer <slope> (a, b) => (c) { p = MatMul(a, b) c = LeakyRelu<alpha: float = @slope>(p) }"


def written(body, folder, functions=(LAYER,)):
    text = f"{HEADER} main (float[N,3] x) => (float[M,3] y) {STORED} {{ {body} }}"
    return write(parser.parse_model("\n".join([text, *(LOCAL + each for each in functions)])), folder)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", BODIES)
def test_agrees_with_onnxruntime_whichever_way_the_data_leads(name, backend, tmp_path):
    path = written(BODIES[name], tmp_path)
    model, x = strop.load(path, backends=[backend]), normal(4, 3)
    for each in (x, -x, abs(x) * 3, -abs(x), x):
        assert_close([model(each)], run_onnxruntime(path, {"x": each}))


@pytest.mark.parametrize("name", TRAINABLE)
def test_a_step_follows_the_gradient_that_onnxruntime_shows(name, tmp_path):
    model = strop.load(written(BODIES[name], tmp_path), backends=["reference"])
    x, target, start, nudge = normal(4, 3), normal(4, 3, seed=1), model.weights["w"], normal(3, 3) * 1e-2
    strop.Trainer(model, loss="mse", optimizer=strop.SGD(1.0), train=["w"]).step(x, target)
    slope, losses = np.sum((start - model.weights["w"]) * nudge), []
    for sign in (1, -1):
        model.weights["w"] = start + sign * nudge
        model.save(tmp_path / "moved.onnx")
        losses.append(np.mean((run_onnxruntime(tmp_path / "moved.onnx", {"x": x})[0] - target) ** 2))
    assert slope == pytest.approx((losses[0] - losses[1]) / 2, rel=0.02)


def test_functions_that_multiply_or_call_themselves_are_refused_unopened(tmp_path):
    tenfold = [
        f"F{n} (a0) => (a10) {{ {' '.join(f'a{k + 1} = local.F{n + 1}(a{k})' for k in range(10))} }}" for n in range(9)
    ]
    with pytest.raises(strop.StropError, match="more than 1,000,000 nodes"):
        strop.load(written("y = local.F0(x)", tmp_path, [*tenfold, "F9 (a) => (b) { b = Neg(a) }"]))
    with pytest.raises(strop.StropError, match="more than 24 deep"):
        strop.load(written("y = local.F(x)", tmp_path, ["F (a) => (b) { b = local.F(a) }"]))


@pytest.mark.parametrize(
    "body",
    [
        "n = Constant<value_ints = [1000000, 1000000]>() y = ConstantOfShape(n)",
        "n = Constant<value_ints = [1000000, 1000000]>() y = Tile(w, n)",
        "n = Constant<value_int = 4000000000>() y = Range(zero, n, one)",
        'n = Constant<value_ints = [0, 0, 0, 9000000000]>() y = Pad<mode = "edge">(x, n)',
        "n = Constant<value_ints = [1, 9000000000]>() y = Resize(x, , , n)",
    ],
)
def test_an_absurd_size_is_refused_before_it_is_allocated(body, tmp_path):
    with pytest.raises(strop.StropError, match=r"node y .*the limit is"):
        strop.load(written(body, tmp_path), backends=["reference"])(normal(1, 3))


def test_an_endless_loop_that_must_be_unrolled_is_refused(tmp_path):
    body = """y = Loop(, yes, x) <body = step (int64 i, bool go, float[K,3] h) => (bool on, float[L,3] g) {
        on = Identity(go) g = Concat<axis = 0>(h, x) }>"""
    with pytest.raises(strop.StropError, match=r"y \(Loop\).*more than 4,095 steps"):
        strop.load(written(body, tmp_path), backends=["reference"])(normal(1, 3))


def test_a_shape_that_depends_on_noise_fits_that_noise(tmp_path):
    body = (
        "n = RandomNormalLike(x) up = Greater(n, small) at = NonZero(up) pairs = Transpose(at) y = GatherND(n, pairs)"
    )
    model = strop.load(written(body, tmp_path), backends=["reference"])
    for _ in range(3):
        assert (model(np.zeros((100, 3))) > 0).all()


def test_weights_in_a_loop_that_data_ends_are_not_silently_frozen(tmp_path):
    body = BODIES["while loop"].replace("g = Add(h, h)", "p = MatMul(h, w) g = Add(h, p)")
    with pytest.raises(strop.StropError, match=r"y \(Loop\)"):
        strop.Trainer(strop.load(written(body, tmp_path), backends=["reference"]), loss="mse").step(
            normal(1, 3), normal(1, 3)
        )


def test_inspect_names_the_host_calls(tmp_path):
    result = CliRunner().invoke(main, ["inspect", str(written("u, at = Unique(x) y = Identity(u)", tmp_path))])
    assert "host calls, in Python, and have no gradient: u (Unique)." in result.output


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_noise_is_fresh_on_each_call(backend, tmp_path):
    model = strop.load(written("n = RandomNormalLike(x) y = Add(x, n)", tmp_path), backends=[backend])
    first, second = (model(np.zeros((400, 3))) for _ in range(2))
    assert (first != second).all()
    assert first.std() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_a_half_float_model_keeps_its_types_and_trains_in_small_steps(half, backend, tmp_path):
    x, w = normal(8, 4).astype(half), normal(4, 4).astype(half)
    path = write(make_model([node("MatMul", "x w", "y")], {"x": x}, {"y": x}, {"w": w}), tmp_path)
    model = strop.load(path, backends=[backend])
    exact = x.astype(np.float32) @ w.astype(np.float32)
    assert type_of(model(x)) == type_of(x)
    np.testing.assert_allclose(model(x).astype(np.float32), exact, rtol=2**-8)
    model.save(tmp_path / "same.onnx")
    assert (tmp_path / "same.onnx").read_bytes() == path.read_bytes()

    # This update is far below what either type can tell apart.
    strop.Trainer(model, loss="mse", optimizer=strop.SGD(1e-5)).step(x, np.zeros((8, 4), np.float32))
    gradient = x.astype(np.float32).T @ exact * 2 / exact.size
    np.testing.assert_allclose(w.astype(np.float32) - model.weights["w"], 1e-5 * gradient, atol=3e-7)
    model.weights["w"] = normal(4, 4, seed=3)
    model.save(tmp_path / "tuned.onnx")
    both = (model, strop.load(tmp_path / "tuned.onnx", backends=[backend]))
    reported, saved = (strop.Trainer(each, "mse").evaluate((x, exact))["loss"] for each in both)
    assert reported == pytest.approx(saved, rel=1e-6)
    model.replace_head(3)
    model.save(tmp_path / "tuned.onnx")
    assert onnx.load(tmp_path / "tuned.onnx").graph.initializer[0].data_type == onnx.helper.np_dtype_to_tensor_dtype(
        x.dtype
    )
    model.weights["w"] = np.full((4, 3), 3.4e38)
    with pytest.raises(strop.StropError, match="'w' has grown too large"):
        model.save(tmp_path / "tuned.onnx")
