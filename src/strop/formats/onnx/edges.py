"""Between what a model's caller passes and gets, and what the rules work on."""

from typing import NamedTuple

from onnx import ValueInfoProto

from strop.errors import UnsupportedError, within
from strop.formats import limits
from strop.formats.base import TensorInfo
from strop.formats.common.dynamic import OBJECT, boxed, unbox
from strop.formats.common.halves import is_half, widen
from strop.formats.onnx.registry import Anything, TensorList
from strop.formats.onnx.tensors import dtype_of
from strop.graph.core import Value
from strop.graph.host import Host
from strop.graph.types import FLOAT32, Array, DType, TensorType


class Edge(NamedTuple):
    """An input or an output. To the caller, a sequence of tensors or of maps is a vector of objects."""

    info: TensorInfo
    element: DType  # of the tensor, or of those in the sequence
    is_sequence: bool

    @classmethod
    def declared(cls, role: str, value: ValueInfoProto) -> "Edge":
        kind = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
        is_sequence = kind.HasField("sequence_type")
        tensor = (kind.sequence_type.elem_type if is_sequence else kind).tensor_type
        with within(f"{role} {value.name!r}"):
            if kind.WhichOneof("value") not in ("tensor_type", "sequence_type", None):
                raise UnsupportedError("It is neither a tensor nor a sequence.", remedy="Export it as a tensor.")
            # Graph editors leave the outputs that they add without a type.
            element = dtype_of(tensor.elem_type) if tensor.elem_type else FLOAT32
        if is_sequence:
            return cls(TensorInfo(value.name, OBJECT, (None,)), element, True)
        # Some exporters write a free axis as -1.
        shape = (n.dim_value if n.HasField("dim_value") and n.dim_value >= 0 else None for n in tensor.shape.dim)
        return cls(TensorInfo(value.name, element, tuple(shape)), element, False)

    def enter(self, x: Value) -> Anything:
        with within(f"input {self.info.name!r}"):
            limits.require_tensor_size(x.shape, x.dtype.itemsize)
        return TensorList(tuple(map(widen, unbox(x)))) if self.is_sequence else widen(x)

    def leave(self, y: Anything) -> Value:
        if isinstance(y, Value):
            return self._narrowed(y)
        if y is None:
            raise UnsupportedError(f"The optional output {self.info.name!r} is empty.")
        return Host("sequence", _box, (TensorType(OBJECT, (len(y.items),)),))(*map(self._narrowed, y.items))

    def _narrowed(self, y: Value) -> Value:
        return y.astype(self.element) if is_half(self.element) and y.dtype == FLOAT32 else y


def _box(*arrays: Array) -> list[Array]:
    return [boxed([each.copy() for each in arrays])]
