"""One small file for each operator and option. A case adds its operators to a builder and returns the outputs."""

import itertools
import struct

import numpy as np
from flatbuffers import flexbuffers
from tflite_models import Builder, Spec, codes, normal

CASES = {}


def case(name, build, **checks):
    """`checks` are keywords of `assert_agrees`."""
    assert name not in CASES, name
    CASES[name] = build, checks


def make(name, path):
    builder = Builder()
    outputs = CASES[name][0](builder)
    return builder.returns(*(outputs if isinstance(outputs, list) else [outputs])).save(path)


def one(operator, *operands, checks=(), **options):
    """A tuple is the shape of a float input, and a Spec is any input. Arrays, lists and Codes are constants."""

    def tensor(b, x):
        if isinstance(x, Spec):
            return b.input(x.shape, x.dtype, scale=x.scale, zero_point=x.zero_point)
        if isinstance(x, Variable):
            return b.variable(x.spec.shape, x.spec.dtype, scale=x.spec.scale, zero_point=x.spec.zero_point)
        if isinstance(x, Codes):
            return b.constant(x.array, scale=x.scale, zero_point=x.zero_point, axis=x.axis)
        return b.input(x) if isinstance(x, tuple) else x if x is None else b.constant(x)

    number = sum(name.startswith(f"{operator}-") for name in CASES)
    case(f"{operator}-{number}", lambda b: b.op(operator, *(tensor(b, x) for x in operands), **options), **dict(checks))


class Variable:
    def __init__(self, *spec):
        self.spec = Spec(*spec)


class Codes:
    def __init__(self, array, scale, zero_point=0, axis=0):
        self.array, self.scale, self.zero_point, self.axis = array, scale, zero_point, axis


def each(**choices):
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


BOTH = (False, True)
X, IMAGE, INTS, FLAGS = (2, 3, 4), (2, 7, 6, 4), Spec("int32", (2, 3, 4)), Spec("bool", (2, 3, 4))
STRIDES = {"stride_h": 2, "stride_w": 1}
DILATED = {"stride_h": 1, "stride_w": 1, "dilation_h_factor": 2, "dilation_w_factor": 3}
POOL = {"stride_h": 2, "stride_w": 3, "filter_height": 3, "filter_width": 2}
RESIZES = [{"align_corners": False}, {"align_corners": True}, {"half_pixel_centers": True}]
# The reference kernel of response normalisation leaves out the last channel of each window; all others count it.
OPTIMISED = {"delegate": True}
STATEFUL = {"calls": 4}

# Each element alone.
UNARY = """ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC LOG_SOFTMAX NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND SIGN
    SIN SQUARE TANH ZEROS_LIKE"""
for name in UNARY.split():
    one(name, X)
one("L2_NORMALIZATION", X, fused_activation_function=0)
for name in ("LOG", "SQRT", "RSQRT"):
    case(name, lambda b, name=name: b.op(name, b.op("ABS", b.input(X))))
for name in ("ADD", "SUB", "MUL", "DIV"):
    for options in each(fused_activation_function=range(4)):
        one(name, X, (3, 1), **options)
for name in ("ADD", "SUB", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "SQUARED_DIFFERENCE", "BITWISE_XOR"):
    one(name, INTS, [3, -2, 5, -4], out="int32")
for name in ("FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "PRELU"):
    one(name, X, (4,))
for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
    one(name, INTS, Spec("int32", (4,)), out="bool")
for name in ("LOGICAL_AND", "LOGICAL_OR"):
    one(name, FLAGS, FLAGS, out="bool")
one("LOGICAL_NOT", FLAGS, out="bool")
one("ATAN2", X, X)
one("POW", X, 3.0)
one("POW", INTS, 3, out="int32")
one("RIGHT_SHIFT", INTS, [0, 1, 2, 3], out="int32")
one("ADD_N", X, X, X)
one("LEAKY_RELU", X, alpha=0.2)
one("GELU", X, approximate=False)
one("GELU", X, approximate=True)
one("SOFTMAX", X, beta=0.7)
one("SELECT", Spec("bool", (2,)), X, X)
one("SELECT_V2", Spec("bool", (4,)), X, (3, 1))
one("BUCKETIZE", X, boundaries=[-1.0, 0.0, 0.5], out="int32")
one("FAKE_QUANT", X, min=-1.1, max=0.7, num_bits=5)
for kind in ("int32", "bool", "int64"):
    one("CAST", X, out=kind)
one("CAST", Spec("uint8", X, 0.5, 3))
one("BITCAST", X, out="int32")
one("BITCAST", INTS, out="uint8")
one("BITCAST", Spec("int16", (3, 2)), out="int32")

# Shapes and positions.
one("RESHAPE", X, [4, -1])
one("RESHAPE", X, new_shape=[-1, 2])
one("SQUEEZE", (2, 1, 3, 1), squeeze_dims=[-1])
one("SQUEEZE", (2, 1, 3, 1), squeeze_dims=[])
one("EXPAND_DIMS", X, np.int32(-2))
one("TRANSPOSE", X, [2, 0, 1])
one("BROADCAST_TO", (3, 1), [2, 3, 4])
one("BROADCAST_ARGS", [3, 1], [2, 1, 4], out="int32")
one("FILL", [2, 3], ())
one("SHAPE", X, out="int64", out_type=4)
one("RANK", X, out="int32")
one("RANGE", np.int32(9), np.int32(1), np.int32(-3), out="int32")
one("RANGE", 0.5, 2.0, 0.4)
one("TILE", X, [2, 1, 3])
one("CONCATENATION", X, (2, 1, 4), axis=-2)
one("PACK", X, X, values_count=2, axis=-1)
one("UNPACK", X, num=3, axis=1, out=[Spec()] * 3)
one("SPLIT", np.int32(-1), X, num_splits=2, out=[Spec()] * 2)
one("SPLIT_V", X, [1, -1, 1], np.int32(2), num_splits=3, out=[Spec()] * 3)
one("PAD", X, [[0, 1], [2, 0], [1, 1]])
one("PADV2", X, [[0, 1], [2, 0], [1, 1]], 2.5)
one("PADV2", X, [[0, 1], [2, 0], [1, 1]], ())
for mode in (0, 1):
    one("MIRROR_PAD", X, [[0, 1], [2, 0], [1, 3]], mode=mode)
one("DILATE", X, [1, 2, 3], 1.5)
one("DEPTH_TO_SPACE", (2, 3, 2, 8), block_size=2)
one("SPACE_TO_DEPTH", (2, 4, 6, 3), block_size=2)
one("SPACE_TO_BATCH_ND", IMAGE, [2, 3], [[1, 0], [1, 2]])
one("SPACE_TO_BATCH_ND", X, [2], [[1, 0]])
one("BATCH_TO_SPACE_ND", (12, 2, 3, 2), [2, 3], [[1, 0], [1, 2]])
one("BATCH_TO_SPACE_ND", (4, 3, 2), [2], [[1, 0]])
one("SLICE", X, [0, 1, 1], [1, -1, 2])
case(
    "SLICE at run time", lambda b: b.op("SLICE", b.input((12,)), b.op("ABS", b.input((1,), "int32"), out="int32"), [2])
)
one("STRIDED_SLICE", X, [0, -1, 1], [2, -9, 9], [1, -1, 2], begin_mask=0)
one("STRIDED_SLICE", X, [1, 1, 1], [0, 2, 0], [1, 1, -1], begin_mask=1, end_mask=5, shrink_axis_mask=2)
one("STRIDED_SLICE", X, [0, 0, -1], [0, 0, 0], [1, 1, 1], ellipsis_mask=1, new_axis_mask=2, shrink_axis_mask=4)
one("STRIDED_SLICE", X, [1, 1, 1], [1, 2, 2], [1, 1, 1], offset=True)
one("STRIDED_SLICE", X, [1], [2], [1], begin_mask=0)
one("REVERSE_V2", X, [1, 2])
one("REVERSE_SEQUENCE", X, [2, 4], seq_dim=2, batch_dim=0)
one("REVERSE_SEQUENCE", X, [2, 1, 2], seq_dim=0, batch_dim=1)
one("GATHER", X, [[2, 0], [1, 1]], axis=1)
one("GATHER", X, [[2, 0], [1, 3]], axis=2, batch_dims=1)
one("GATHER", X, [[2, 0], [1, 1]], axis=-2, batch_dims=-1)
one("GATHER_ND", X, [[1, 2], [0, 1], [1, 2]])
one("EMBEDDING_LOOKUP", [2, 0, 2], (3, 4))
for combiner in range(3):
    one(
        "EMBEDDING_LOOKUP_SPARSE",
        [1, 2, 0],
        [[0, 0], [2, 0], [2, 1]],
        [3, 2],
        [1.0, 2.0, 4.0],
        (3, 4),
        combiner=combiner,
    )
one("SCATTER_ND", [[1], [3], [1]], (3, 2), [5, 2])
one("SPARSE_TO_DENSE", [[0, 1], [2, 0]], [3, 2], (2,), 0.5, validate_indices=False)
one("SPARSE_TO_DENSE", [0, 3], [5], (), 0.5, validate_indices=False)
one("DYNAMIC_UPDATE_SLICE", X, (1, 2, 2), Spec("int32", (3,)))
for axis in (-1, 0, 1):
    one("ONE_HOT", Spec("int32", (3, 4)), np.int32(5), 2.0, -1.0, axis=axis)
one("MATRIX_DIAG", X)
one("MATRIX_SET_DIAG", X, (2, 3))
one("MATRIX_SET_DIAG", (4, 3), (3,))
one("TOPK_V2", INTS, np.int32(3), out=["int32", "int32"])
one("WHERE", FLAGS, out="int64")
one("UNIQUE", Spec("int32", (30,)), out=["int32", "int32"], idx_out_type=2)
one("SEGMENT_SUM", (4, 3), [0, 0, 1, 2])
for name in ("SUM", "PROD", "MAX", "MIN"):
    one(f"UNSORTED_SEGMENT_{name}", (4, 3), [2, 0, -1, 2], np.int32(4))

# Reductions.
for options in each(keep_dims=BOTH):
    for name in ("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"):
        one(name, X, [0, -1, 2], **options)
    for name in ("REDUCE_ANY", "REDUCE_ALL"):
        one(name, FLAGS, [1], out="bool", **options)
one("MEAN", INTS, [1], out="int32", keep_dims=False)
one("ARG_MAX", INTS, [1], out="int64", output_type=4)
one("ARG_MIN", X, np.int32(-1), out="int32", output_type=2)
for options in each(exclusive=BOTH, reverse=BOTH):
    one("CUMSUM", X, np.int32(1), **options)
one("LOCAL_RESPONSE_NORMALIZATION", IMAGE, radius=1, bias=1.5, alpha=0.3, beta=0.6, checks=OPTIMISED)

# Windows and products.
for padding in (0, 1):
    for options in (STRIDES | {"fused_activation_function": 3}, DILATED):
        one("CONV_2D", IMAGE, normal(6, 3, 2, 4), normal(6), padding=padding, **options)
        one("DEPTHWISE_CONV_2D", IMAGE, normal(1, 3, 2, 8), normal(8), padding=padding, depth_multiplier=2, **options)
    for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D"):
        one(name, IMAGE, padding=padding, fused_activation_function=2 * padding, **POOL)
    size = [2, 14, 6, 5] if padding == 0 else [2, 15, 7, 5]
    one("TRANSPOSE_CONV", size, normal(5, 3, 2, 4), IMAGE, normal(5), padding=padding, **STRIDES)
    solid = {"padding": padding, "stride_d": 1, **STRIDES}
    one("CONV_3D", (1, 4, 5, 4, 3), normal(2, 3, 2, 3, 2), normal(2), dilation_d_factor=2, **solid)
    size = [1, 4, 10, 4, 2] if padding == 0 else [1, 5, 11, 5, 2]
    one("CONV_3D_TRANSPOSE", size, normal(2, 3, 2, 2, 3), (1, 4, 5, 4, 3), normal(2), **solid)
one("CONV_2D", IMAGE, normal(6, 2, 2, 2), normal(6), **STRIDES)
one(
    "Convolution2DTransposeBias",
    (1, 3, 4, 2),
    normal(3, 2, 2, 2),
    normal(3),
    custom=struct.pack("<3i", 1, 2, 2),
    out=Spec("float32", (1, 6, 8, 3)),
    checks={"delegate": True},
)
for options in each(keep_num_dims=BOTH, fused_activation_function=(0, 1)):
    one("FULLY_CONNECTED", X, normal(5, 4), normal(5) if options["keep_num_dims"] else None, **options)
for options in each(adjoint_lhs=BOTH, adjoint_rhs=BOTH):
    one("BATCH_MATMUL", (2, 1, 4, 4), (3, 4, 4), **options)
for options, size in itertools.product(RESIZES, ([14, 12], [3, 11], [1, 4])):
    one("RESIZE_BILINEAR", IMAGE, size, **options)
    one("RESIZE_NEAREST_NEIGHBOR", IMAGE, size, **options)
one("RESIZE_NEAREST_NEIGHBOR", IMAGE, [10, 9], align_corners=True, half_pixel_centers=True)
for part, lengths in zip(("REAL", "IMAG", "COMPLEX_ABS"), ([4, 8], [2, 4], [1, 512]), strict=True):
    case(part, lambda b, p=part, n=lengths: b.op(p, b.op("RFFT2D", b.input((2, 3, 6)), n, out="complex64")))


def spectrum(b):
    """As converters write a real FFT: its complex result goes through operators on shapes."""
    z = b.op("RESHAPE", b.op("RFFT2D", b.input((3, 1, 8)), [1, 8], out="complex64"), [3, 5], out="complex64")
    product = b.op("MUL", z, z, out="complex64")
    return [b.op("COMPLEX_ABS", z), b.op("IMAG", product), b.op("CAST", z), b.op("SHAPE", z, out="int32", out_type=2)]


case("spectrum", spectrum)


# Detection.
def boxes(count):
    corners = np.random.default_rng(0).uniform(0, 1, (count, 2)).astype(np.float32)
    return np.concatenate([corners, corners + 0.5], 1)


one("NON_MAX_SUPPRESSION_V4", boxes(30), (30,), np.int32(12), 0.3, -0.5, out=["int32", "int32"])
for sigma in (0.0, 0.4):
    one("NON_MAX_SUPPRESSION_V5", boxes(30), (30,), np.int32(8), 0.6, 0.1, sigma, out=["int32", "float32", "int32"])
for options in ({}, {"use_regular_nms": True, "detections_per_class": 3}):
    options |= {"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 3}
    options |= {"nms_score_threshold": 0.1, "nms_iou_threshold": 0.4}
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    raw = bytes(flexbuffers.Dumps(options))
    one("TFLite_Detection_PostProcess", (1, 40, 4), (1, 40, 4), boxes(40), custom=raw, out=[Spec()] * 4)


# Recurrent layers. `matrix` makes weights, as floats or for a dynamic-range layer.
def floats(*shape, seed=0):
    return normal(*shape, seed=seed) / 2


def dynamic(*shape, seed=0):
    return Codes(codes(*shape, seed=seed, reach=127), 0.004 + seed / 5000)


def lstm_weights(matrix, coupled=False, peepholes=False, projection=False, seed=0):
    """An LSTM's inputs 1 to 17, for 4 features and 5 cells."""

    def gates(make, *shape, first=0):
        return [None if coupled and not gate else make(*shape, seed=seed + first + gate) for gate in range(4)]

    return [
        *gates(matrix, 5, 4),
        *gates(matrix, 5, 3 if projection else 5, first=4),
        *(gates(matrix, 5)[:3] if peepholes else [None] * 3),
        *gates(floats, 5, first=4),
        *([matrix(3, 5), floats(3)] if projection else [None] * 2),
    ]


def lstm_state(projection=False):
    return Variable("float32", (2, 3 if projection else 5)), Variable("float32", (2, 5))


TANH = {"fused_activation_function": 4}
for matrix, asymmetric in ((floats, False), (dynamic, False), (dynamic, True)):
    common = {"checks": STATEFUL, "asymmetric_quantize_inputs": asymmetric}
    for time_major, form in zip(
        BOTH * 2, ({}, {"coupled": True}, {"peepholes": True}, {"projection": True}), strict=True
    ):
        x = (3, 2, 4) if time_major else X
        inputs = [*lstm_weights(matrix, **form), *lstm_state("projection" in form)]
        clips = {"cell_clip": 0.8, "proj_clip": 0.4} if time_major else {}
        one("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *inputs, time_major=time_major, **TANH, **clips, **common)
        norms = [None if "coupled" in form and not gate else floats(5, seed=gate) for gate in range(4)]
        one("LSTM", (2, 4), *inputs, *norms, **TANH, **clips, **common)
    cell = [matrix(5, 4), matrix(5, 5), floats(5), Variable("float32", (2, 5))]
    other = [matrix(5, 4, seed=1), matrix(5, 5, seed=1), floats(5), Variable("float32", (2, 5))]
    one("RNN", (2, 4), *cell, fused_activation_function=1, **common)
    for flag in BOTH:
        x, out = (3, 2, 4) if flag else X, [Spec()] * (2 - flag)
        one("UNIDIRECTIONAL_SEQUENCE_RNN", x, *cell, time_major=flag, **TANH, **common)
        both = {"time_major": flag, "merge_outputs": flag, "out": out, **TANH, **common}
        extra = [x, matrix(5, 4, seed=2), matrix(5, 4, seed=3)] if flag and matrix is floats else [None] * 3
        if matrix is floats or not flag:  # time first, LiteRT's dynamic-range kernel strays far from its float one
            one("BIDIRECTIONAL_SEQUENCE_RNN", x, *cell, *other, *extra, **both)
        sides = [*lstm_weights(matrix), *lstm_weights(matrix, seed=9), *lstm_state(), *lstm_state()]
        extra = [x, *(matrix(5, 4, seed=20 + n) for n in range(8))] if flag and matrix is floats else [None] * 9
        one("BIDIRECTIONAL_SEQUENCE_LSTM", x, *sides, *extra, **both)
    memory = Variable("float32", (2, 18))
    one("SVDF", (2, 4), matrix(6, 4), matrix(6, 3), floats(3), memory, rank=2, fused_activation_function=1, **common)


# Control flow and variables.
def counted_loop(b, grows=False):
    """x = tanh(x @ w + rows[i]) for i below 3, as converters write a GRU. It may also collect every x."""
    shapes = [((), "int32"), ((2, 4), "float32"), ((3, 2, 4), "float32"), ((-1, 4), "float32")]
    test, body = b.subgraph(), b.subgraph()
    i, *_ = (test.input(*spec) for spec in shapes)
    test.returns(test.op("LESS", i, np.int32(3), out="bool"))
    i, x, rows, seen = (body.input(*spec) for spec in shapes)
    x = body.op("TANH", body.op("ADD", body.op("FULLY_CONNECTED", x, floats(4, 4), None), body.op("GATHER", rows, i)))
    seen = body.op("CONCATENATION", seen, x, axis=0) if grows else seen
    body.returns(body.op("ADD", i, np.int32(1), out="int32"), x, rows, seen)
    first = [np.int32(0), np.zeros((2, 4), np.float32), b.input((3, 2, 4)), b.input((1, 4))]
    out = [Spec(dtype, shape) for shape, dtype in shapes]
    return b.op("WHILE", *first, out=out, cond_subgraph_index=test.index, body_subgraph_index=body.index)[1::2]


def open_loop(b):
    test, body = b.subgraph(), b.subgraph()
    total = test.op("SUM", test.op("ABS", test.input(X)), [0, 1, 2], keep_dims=False)
    test.returns(test.op("LESS", total, 500.0, out="bool"))
    body.returns(body.op("MUL", body.input(X), 1.5))
    return b.op("WHILE", b.input(X), cond_subgraph_index=test.index, body_subgraph_index=body.index)


def handle(b):
    return b.op("VAR_HANDLE", out="resource", shared_name="total")


def with_variable(b):
    start = b.subgraph()
    start.op("ASSIGN_VARIABLE", handle(start), np.ones((1, 4), np.float32), out=[])
    b.op("CALL_ONCE", out=[], init_subgraph_index=start.index)


def accumulate(b, x):
    variable = handle(b)
    total = b.op("ADD", b.op("READ_VARIABLE", variable, out=Spec(shape=(1, 4))), x, out=Spec(shape=(1, 4)))
    b.op("ASSIGN_VARIABLE", variable, total, out=[])
    return total


def running_total(b):
    with_variable(b)
    return accumulate(b, b.input((1, 4), name="x"))


def branch(b, other):
    with_variable(b)
    then, otherwise = b.subgraph(), b.subgraph()
    then.returns(accumulate(then, then.input((1, 4))))
    otherwise.returns(otherwise.op(other, otherwise.input((1, 4)), [1, 0]))
    flag = b.op("GREATER", b.input((1,)), -0.3, out="bool")
    return b.op("IF", flag, b.input((1, 4)), then_subgraph_index=then.index, else_subgraph_index=otherwise.index)


case("WHILE with a counter", counted_loop)
case("WHILE that grows", lambda b: counted_loop(b, grows=True))
case("WHILE on data", open_loop)
case("variables", running_total, calls=4)
case("IF with one shape", lambda b: branch(b, "REVERSE_V2"), calls=8)
case("IF with two shapes", lambda b: branch(b, "TRANSPOSE"), calls=8)

# Quantised operators.
NEAR = {"steps": 1}
for dtype, zero, unit in (("int8", -9, 1.0), ("uint8", 119, 1.0), ("int16", 0, 1 / 256)):

    def q(scale, shape=(), shift=0, dtype=dtype, zero=zero, unit=unit):
        return Spec(dtype, shape, scale * unit, zero + shift * bool(zero))

    def fixed(scale, zero_point, dtype=dtype):
        if dtype == "int16":
            return Spec(dtype, (), 2**-15, 0)
        return Spec(dtype, (), scale, zero_point + 128 * (dtype == "uint8"))

    x, image, out = q(0.031, (4, 8, 16)), q(0.031, IMAGE), q(0.043, shift=11)
    for name, activation in itertools.product(("ADD", "SUB", "MUL"), (0, 3)):
        extra = {} if name == "MUL" else {"pot_scale_int16": False}
        one(name, x, q(0.017, (8, 16), 5), out=out, fused_activation_function=activation, **extra)
    for name in ("RELU", "RELU6"):
        one(name, x, out=out)
    one("QUANTIZE", X, out=out)
    one("QUANTIZE", x, out=Spec("int8", (), 0.05, 3))
    one("DEQUANTIZE", x)
    one("LEAKY_RELU", x, out=out, alpha=0.3)
    one("LOGISTIC", x, out=fixed(1 / 256, -128))
    one("TANH", x, out=fixed(1 / 128, 0))
    one("SOFTMAX", x, out=fixed(1 / 256, -128), beta=1.0, checks={"steps": int(dtype != "int16")})
    one("MEAN", image, [1, 2], out=q(0.011, shift=4), keep_dims=True)
    one("MEAN", x, [1], out=q(0.031), keep_dims=False)
    one("SUM", x, [1], out=q(0.2, shift=4), keep_dims=False)
    one("PAD", image, [[0, 0], [1, 2], [0, 1], [0, 0]], out=q(0.031))
    one("MAXIMUM", x, x, out=q(0.031))
    one("REDUCE_MAX", x, [1], out=q(0.031), keep_dims=False)
    one("CONCATENATION", x, x, out=q(0.031), axis=1)
    for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
        one(name, image, out=q(0.031), padding=0, fused_activation_function=1 * (name[0] == "M"), **POOL)
    for options in RESIZES:
        one("RESIZE_BILINEAR", image, [11, 13], out=q(0.031), checks={"steps": int(dtype == "uint8")}, **options)
    if dtype != "int16":
        one("HARD_SWISH", x, out=q(0.02, shift=-90))
        one("PRELU", x, Codes(codes(16, dtype=dtype), 0.004, zero), out=out)
        one("GREATER", x, q(0.017, (8, 16), 5), out="bool")
        one("ARG_MAX", x, [2], out="int32", output_type=2)
        one("L2_NORMALIZATION", x, out=fixed(1 / 128, 0), fused_activation_function=0, checks=NEAR)
        one("LOG_SOFTMAX", x, out=fixed(1 / 16, 127), checks=NEAR)
        one("DIV", x, Codes(np.array([90, 100], dtype).repeat(8), 0.02, 3), out=out, checks=NEAR)
    if dtype != "uint8":
        for name in ("ABS", "EXP", "GELU"):
            one(name, x, out=out, checks=NEAR)
        one("BATCH_MATMUL", x, q(0.02, (4, 5, 16), 3), out=q(0.2), adjoint_rhs=True)
        one("BATCH_MATMUL", q(0.031, (8, 16)), q(0.02, (4, 16, 5), 3), out=q(0.2), adjoint_rhs=False)
    for per_channel, wide in [(False, False)] if dtype == "uint8" else [(False, False), (True, dtype == "int16")]:

        def layer(*shape, axis=0, dtype=dtype, per_channel=per_channel, wide=wide, unit=unit):
            scale = np.linspace(0.002, 0.005, shape[axis]) if per_channel else np.array(0.003)
            weights = codes(*shape, dtype="uint8") if dtype == "uint8" else codes(*shape, reach=127)
            bias = codes(shape[axis], dtype="int64" if wide else "int32", reach=4000)
            return Codes(weights, scale, 131 * (dtype == "uint8"), axis), Codes(bias, scale * 0.031 * unit)

        for options in (STRIDES | {"fused_activation_function": 1}, DILATED):
            one("CONV_2D", image, *layer(6, 3, 2, 4), out=out, **options)
            if wide or dtype != "int16":
                one("DEPTHWISE_CONV_2D", image, *layer(1, 3, 2, 8, axis=3), out=out, depth_multiplier=2, **options)
        one("FULLY_CONNECTED", x, *layer(24, 16), out=out, fused_activation_function=2 * per_channel)
        weights, bias = layer(5, 3, 2, 4)
        one("TRANSPOSE_CONV", [2, 14, 6, 5], weights, image, bias, out=out, **STRIDES)
one("CONCATENATION", Spec("uint8", X, 0.03, 100), Spec("uint8", X, 0.05, 7), out=Spec("uint8", (), 0.04, 90), axis=1)
one("SQUARED_DIFFERENCE", Spec("int8", IMAGE, 0.03, -9), Spec("int8", IMAGE, 0.017, 4), out=Spec("int8", (), 0.2, -99))
one("ELU", Spec("int8", X, 0.03, 5), out=Spec("int8", (), 0.02, -70))
one("FULLY_CONNECTED", Spec("int8", (16, 8), 0.5), Codes(codes(9, 8, reach=3), 0.25), None, out=Spec("int8", (), 1.0))

# Dynamic range.
for per_channel in BOTH:

    def weights(*shape, axis=0, per_channel=per_channel):
        return Codes(
            codes(*shape, reach=127), np.linspace(0.002, 0.005, shape[axis]) if per_channel else 0.003, 0, axis
        )

    one("CONV_2D", IMAGE, weights(6, 3, 2, 4), normal(6), fused_activation_function=1, **STRIDES)
    for options in each(asymmetric_quantize_inputs=BOTH, keep_num_dims=[per_channel]):
        one("FULLY_CONNECTED", X, weights(5, 4), normal(5), **options)
    one("EMBEDDING_LOOKUP", [2, 0, 2], weights(3, 4))
one("DEPTHWISE_CONV_2D", IMAGE, weights(1, 3, 2, 4, axis=3), normal(4), depth_multiplier=1, **STRIDES)
one("TRANSPOSE_CONV", [2, 14, 6, 5], weights(5, 3, 2, 4), IMAGE, normal(5), **STRIDES)
for options in each(asymmetric_quantize_inputs=BOTH):
    one("BATCH_MATMUL", X, dynamic(4, 5), **options)


# Integer recurrent layers.
def integer_lstm(coupled=False, peepholes=False, projection=False, normalised=False, cell_scale=2**-12, **options):
    def gates(make):
        return [None if coupled and not gate else make(gate) for gate in range(4)]

    def wide(dtype, scale, reach, length=5):
        return lambda gate: Codes(codes(length, dtype=dtype, seed=gate, reach=reach), scale)

    hidden, width = Spec("int8", (), 0.007, 3), 3 if projection else 5
    state = Spec("int8", (), 0.005, -4) if projection else hidden
    inputs = lstm_weights(dynamic, coupled, False, projection)
    inputs[8:11] = gates(wide("int16", 3e-5, 30000))[:3] if peepholes else [None] * 3
    inputs[11:15] = gates(wide("int32", 1e-7, 3000000) if normalised else wide("int32", 1e-4, 3000))
    inputs[16] = wide("int32", 3e-5, 3000, 3)(0) if projection else None
    inputs += [Variable("int8", (2, width), *state[2:4]), Variable("int16", (2, 5), cell_scale)]
    inputs += gates(wide("int16", 1e-4, 15000)) if normalised else [None] * 4
    between = [*[Spec("int16", (), 3e-4)] * 4, hidden]
    options |= {"out": state, "intermediates": between, "checks": STATEFUL | {"steps": 1 * normalised}, **TANH}
    one("UNIDIRECTIONAL_SEQUENCE_LSTM", Spec("int8", (2, 2, 4), 0.02, 7), *inputs, **options)


integer_lstm(time_major=True, cell_scale=2**-15)
integer_lstm(coupled=True, cell_clip=0.4, cell_scale=2**-9)
# Each alone: with a projection, LiteRT's integer kernel runs the peepholes over too few cells.
integer_lstm(peepholes=True)
integer_lstm(projection=True, proj_clip=0.3)
integer_lstm(normalised=True, cell_scale=2**-11)
one(
    "SVDF",
    Spec("int8", (2, 4), 0.02, 7),
    dynamic(6, 4),
    Codes(codes(6, 3, dtype="int16", reach=500), 0.002),
    Codes(codes(3, dtype="int32", reach=90000), 2e-6),
    Variable("int16", (2, 18), 0.001),
    out=Spec("int8", (), 0.02, -128),
    rank=2,
    fused_activation_function=1,
    checks=STATEFUL,
)
