"""Small TFLite and circle files for tests, and LiteRT to judge them."""

import re
from typing import NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from circle_schema.v0_10 import circle

import strop

# Operators whose table of options is not called after them.
OPTIONS = {
    "Pool2D": "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
    "Reducer": "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_ANY REDUCE_ALL",
    "SequenceRNN": "UNIDIRECTIONAL_SEQUENCE_RNN",
    "L2Norm": "L2_NORMALIZATION",
    "Conv3D": "CONV_3D_TRANSPOSE",
    "Random": "RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL",
}


def table(name, /, **fields):
    made = getattr(getattr(circle, name), f"{name}T")()
    for field, value in fields.items():
        camel = re.sub("_(.)", lambda letter: letter[1].upper(), field)
        assert hasattr(made, camel), f"{name} has no field {camel}"
        setattr(made, camel, value)
    return made


class Spec(NamedTuple):
    """A tensor to make. With a `scale` it is quantised: along `axis`, if that is a list."""

    dtype: str = "float32"
    shape: tuple = ()  # -1 is a free axis
    scale: object = None
    zero_point: object = 0
    axis: int = 0


class Builder:
    """Tensors are their indices. An array given as an operand becomes a constant, and None is left out."""

    def __init__(self, model=None):
        self.model = model or table("Model", version=3, operator_codes=[], subgraphs=[], buffers=[table("Buffer")])
        self.graph = table("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
        self.index = len(self.model.subgraphs)
        self.model.subgraphs.append(self.graph)

    def subgraph(self):
        return Builder(self.model)

    def tensor(self, spec=Spec(), name=None, **fields):  # noqa: B008
        made = table(
            "Tensor",
            name=name or f"t{self.index}_{len(self.graph.tensors)}",
            type=getattr(circle.TensorType.TensorType, spec.dtype.upper()),
            shape=[abs(n) for n in spec.shape],
            shape_signature=list(spec.shape) if -1 in spec.shape else None,
            **fields,
        )
        if spec.scale is not None:
            scale = np.atleast_1d(spec.scale).astype(np.float32)
            zero_point = np.broadcast_to(spec.zero_point, scale.shape).astype(np.int64)
            made.quantization = table(
                "QuantizationParameters", scale=scale, zero_point=zero_point, quantized_dimension=spec.axis
            )
        self.graph.tensors.append(made)
        return len(self.graph.tensors) - 1

    def input(self, shape, dtype="float32", name=None, **quantization):
        self.graph.inputs.append(self.tensor(Spec(dtype, tuple(shape), **quantization), name))
        return self.graph.inputs[-1]

    def buffer(self, data):
        self.model.buffers.append(table("Buffer", data=np.frombuffer(data, np.uint8)))
        return len(self.model.buffers) - 1

    def constant(self, array, name=None, **quantization):
        """Python's numbers become int32 and float32."""
        if not isinstance(array, np.ndarray | np.generic):
            array = np.array(array)
            array = array.astype({"i": np.int32, "f": np.float32, "b": bool}[array.dtype.kind])
        return self.tensor(
            Spec(array.dtype.name, array.shape, **quantization), name, buffer=self.buffer(array.tobytes())
        )

    def variable(self, shape, dtype="float32", **quantization):
        return self.tensor(Spec(dtype, tuple(shape), **quantization), is_variable=True)

    def op(self, name, *inputs, out=Spec(), custom=None, intermediates=(), **options):  # noqa: B008
        """Add an operator, and return its result or results. `out` is a Spec, an element type, or a list of them."""
        number = 32 if custom is not None else getattr(circle.BuiltinOperator.BuiltinOperator, name)
        code = table("OperatorCode", deprecated_builtin_code=min(number, 127), builtin_code=number)
        code.version = 2 if name == "BROADCAST_TO" else 1  # LiteRT has no first version of it
        code.customCode = name if custom is not None else None
        self.model.operatorCodes.append(code)
        operands = [-1 if x is None else x if type(x) is int else self.constant(x) for x in inputs]
        specs = out if isinstance(out, list) else [out]
        results = [self.tensor(Spec(each) if isinstance(each, str) else each) for each in specs]
        operator = table("Operator", opcode_index=len(self.model.operatorCodes) - 1, inputs=operands, outputs=results)
        operator.customOptions = None if custom is None else np.frombuffer(custom, np.uint8)
        operator.intermediates = [self.tensor(each) for each in intermediates] or None
        if options:
            stem = next((stem for stem, names in OPTIONS.items() if name in names.split()), name.replace("_", ""))
            kind = next(each for each in dir(circle) if each.lower() == f"{stem}options".lower())
            second = "" if hasattr(circle.BuiltinOptions.BuiltinOptions, kind) else "2"
            union = getattr(getattr(circle, f"BuiltinOptions{second}"), f"BuiltinOptions{second}")
            setattr(operator, f"builtinOptions{second}Type", getattr(union, kind))
            setattr(operator, f"builtinOptions{second}", table(kind, **options))
        self.graph.operators.append(operator)
        return results if isinstance(out, list) else results[0]

    def returns(self, *outputs):
        self.graph.outputs = list(outputs)
        return self

    def save(self, path):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"CIR0" if path.suffix == ".circle" else b"TFL3")
        path.write_bytes(builder.Output())
        return path


class LiteRT:
    """The reference kernels unless `delegate` is set. State carries over from call to call."""

    def __init__(self, path, delegate=False):
        kernels = OpResolverType.AUTO if delegate else OpResolverType.BUILTIN_REF
        self.interpreter = Interpreter(str(path), experimental_op_resolver_type=kernels, num_threads=1)
        self.interpreter.allocate_tensors()

    def __call__(self, *inputs):
        interpreter = self.interpreter
        details = interpreter.get_input_details()
        if any(tuple(each["shape"]) != x.shape for each, x in zip(details, inputs, strict=True)):
            for each, x in zip(details, inputs, strict=True):
                interpreter.resize_tensor_input(each["index"], x.shape)
            interpreter.allocate_tensors()
        for each, x in zip(details, inputs, strict=True):
            interpreter.set_tensor(each["index"], x)
        interpreter.invoke()
        return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def codes(*shape, dtype="int8", seed=0, reach=None):
    limits = np.iinfo(dtype)
    low, high = (-reach, reach) if reach else (limits.min, limits.max)
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, dtype, endpoint=True)


def random_inputs(path, seed=0):
    """Noise of the types and shapes that the file declares. Integers that are not codes stay small."""

    def noise(detail, at):
        shape, dtype = detail["shape"].tolist(), np.dtype(detail["dtype"])
        if dtype.kind in "fb":
            x = normal(*shape, seed=100 * seed + at)
            return np.asarray(x > 0 if dtype.kind == "b" else x, dtype)
        return np.asarray(codes(*shape, dtype=dtype, seed=100 * seed + at, reach=None if dtype.itemsize < 4 else 9))

    return [noise(each, at) for at, each in enumerate(Interpreter(str(path)).get_input_details())]


def results(model, *inputs):
    outputs = model(*inputs)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def assert_same(found, expected, tolerance=1e-5, steps=0):
    """Floats agree to `tolerance` of the largest value, and integers to `steps`."""
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        allowed = tolerance * np.abs(theirs).max(initial=0) if theirs.dtype.kind == "f" else steps
        np.testing.assert_allclose(ours.astype(np.float64), theirs.astype(np.float64), rtol=0, atol=allowed)


def assert_agrees(path, *inputs, backend="reference", calls=1, delegate=False, **bounds):
    """With several `calls`, both sides carry their state over."""
    model, judge = strop.load(path, backends=[backend], stateful=calls > 1), LiteRT(path, delegate)
    for call in range(calls):
        feeds = inputs or random_inputs(path, call)
        assert_same(results(model, *feeds), judge(*feeds), **bounds)
