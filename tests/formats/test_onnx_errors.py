"""A bad file gives one error, which names the file and the fault."""

import contextlib

import numpy as np
import pytest
from onnx import TensorProto
from onnx_models import ints, make_model, node, normal, write

from strop.errors import ShapeError, StropError, UnsupportedError
from strop.formats import open_file
from strop.graph.types import type_of

X = normal(1, 2, 4, 4)


def model_of(*nodes):
    stored = {"w": normal(3, 2, 1, 1), "shape": ints(1, -1)}
    return make_model(nodes, {"x": X}, {"y": None}, stored)


def valid_model():
    return model_of(node("Conv", "x w", "h", pads=[1, 0, 1, 0], auto_pad="NOTSET"), node("Reshape", "h shape", "y"))


def test_what_is_not_a_model_file(tmp_path):
    (tmp_path / "folder.onnx").mkdir()
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "text.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "model.pt").touch()
    faults = {"missing.onnx": "no file", "folder.onnx": "is a folder", "empty.onnx": "empty"}
    for name, fault in (faults | {"text.onnx": "not an ONNX model", "model.pt": "not in a format"}).items():
        with pytest.raises(StropError, match=fault) as caught:
            open_file(tmp_path / name)
        assert name in str(caught.value)


def test_a_file_cut_at_any_byte_is_refused(tmp_path):
    data, path = valid_model().SerializeToString(), tmp_path / "cut.onnx"
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(StropError, match=r"cut\.onnx: It is empty, cut short"):
            open_file(path)


def test_a_damaged_byte_gives_no_other_kind_of_error(tmp_path):
    data, path = valid_model().SerializeToString(), tmp_path / "damaged.onnx"
    for at in range(len(data)):
        for flip in (0x01, 0x10, 0x80):
            path.write_bytes(data[:at] + bytes([data[at] ^ flip]) + data[at + 1 :])
            with contextlib.suppress(StropError):
                file = open_file(path)
                file.graph([type_of(X)] * len(file.inputs))


def test_one_error_lists_every_unsupported_operator(tmp_path):
    model = model_of(node("Foo", "x", "a"), node("Foo", "a", "b"), node("Bar", "b", "y", domain="my.ops"))
    with pytest.raises(UnsupportedError, match=r"Foo \(node 'a_node' and 1 more\), my\.ops\.Bar \(node 'y_node'\)"):
        open_file(write(model, tmp_path))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Relu", "y", "a"), node("Relu", "a", "y")], "cycle, which node a_node"),
        ([node("Add", "x ghost", "y")], r"y_node \(Add\): It reads 'ghost'"),
        ([node("Relu", "x", "a")], "Nothing computes the output 'y'"),
        ([node("Relu", "x", "y"), node("Tanh", "x", "y")], "'y' is defined twice"),
        ([node("Relu", "x", "y", slope=0.1)], "does not know its attribute 'slope'"),
        ([node("Softmax", "x", "y", axis=1.5)], "'axis' is FLOAT, where INT is needed"),
        ([node("Concat", "x x", "y")], "attribute 'axis' is missing"),
        ([node("Conv", "x w", "y", auto_pad="SAME")], "auto_pad='SAME'.*'SAME_UPPER'"),
        ([node("Conv", "x", "y")], r"input 1 \(weights\) is missing"),
        ([node("Det", "x", "y", axis=1)], "not a valid node"),
        ([node("Relu", "x x", "y")], "2 inputs, but takes at most 1"),
    ],
)
def test_an_inconsistent_graph_is_refused_on_opening(tmp_path, nodes, message):
    with pytest.raises(StropError, match=rf"model\.onnx: .*{message}"):
        open_file(write(model_of(*nodes), tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"raw_data": bytes(20)}, r"holds 20 bytes, but float32\[3, 2, 1, 1\] needs 24"),
        ({"dims": [2**20]}, "holds 24 bytes"),
        ({"dims": [2**40]}, "the limit is"),
        ({"dims": [-1, -1]}, "negative length"),
        ({"data_type": TensorProto.COMPLEX64}, "element type COMPLEX64"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, change, message):
    model = valid_model()
    model.graph.initializer[0].MergeFrom(TensorProto(**change))
    with pytest.raises(StropError, match=rf"model\.onnx: tensor 'w': .*{message}"):
        open_file(write(model, tmp_path))


@pytest.mark.parametrize(
    ("nodes", "kind", "message"),
    [
        ([node("Add", "x w", "a"), node("MatMul", "a w", "y")], ShapeError, "Cannot multiply"),
        ([node("Conv", "x w", "y", pads=[1, 1, 1])], StropError, "do not fit together"),
        (
            [node("Cast", "x", "s", to=7), node("Reshape", "x s", "y")],
            UnsupportedError,
            "depends on the values",
        ),
        ([node("Relu", "x", "y more")], UnsupportedError, "only its first 1 output"),
    ],
)
def test_a_node_that_cannot_be_built_is_named(tmp_path, nodes, kind, message):
    file = open_file(write(model_of(*nodes), tmp_path))
    with pytest.raises(kind, match=rf"model\.onnx: node y_node .*{message}"):
        file.graph([type_of(X)])


def test_probabilities_on_which_runtimes_disagree_are_refused(tmp_path):
    model = model_of(node("SVMClassifier", "x", "label y", domain="ai.onnx.ml", prob_a=[1.0, 1.0, 1.0]))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    with pytest.raises(UnsupportedError, match="probability=False"):
        open_file(write(model, tmp_path))


def test_an_index_out_of_range_names_its_node(tmp_path):
    ids = np.array([0, 3])
    model = make_model([node("Gather", "table ids", "y")], {"ids": ids}, {"y": None}, {"table": normal(3, 2)})
    with pytest.raises(StropError, match=r"y_node \(Gather\): the index 3 is out of range"):
        open_file(write(model, tmp_path)).graph([type_of(ids)]).evaluate(ids)
