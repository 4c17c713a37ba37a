"""Make the demo's model and pictures: `python -m scripts.make_demo`. Strop itself trains the model.

The file is written as exporters write them: batch fixed at 1, a constant Reshape, scaling inside, Softmax at the end.
"""

import argparse
import math

import numpy as np
import onnx

import strop
from benchmarks import fashion
from strop.demo import MODEL, PICTURES

PICTURES_SHIPPED = 3000
NETWORK = """
<ir_version: 8, opset_import: ["" : 17]>
clothes (float[1, 1, 28, 28] picture) => (float[1, 10] scores)
<float white = {255}, int64[2] row = {1, 1568}>
{
    scaled = Div(picture, white)
    [conv1] c1 = Conv<pads = [1, 1, 1, 1]>(scaled, conv1_weight, conv1_bias)
    r1 = Relu(c1)
    p1 = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r1)
    [conv2] c2 = Conv<pads = [1, 1, 1, 1]>(p1, conv2_weight, conv2_bias)
    r2 = Relu(c2)
    p2 = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r2)
    features = Reshape(p2, row)
    [hidden] h = Gemm<transB = 1>(features, hidden_weight, hidden_bias)
    r3 = Relu(h)
    [head] logits = Gemm<transB = 1>(r3, head_weight, head_bias)
    scores = Softmax(logits)
}
"""
LAYERS = {"conv1": (16, 1, 3, 3), "conv2": (32, 16, 3, 3), "hidden": (64, 1568), "head": (10, 64)}


def untrained() -> onnx.ModelProto:
    model = onnx.parser.parse_model(NETWORK)
    random = np.random.default_rng(0)
    for name, shape in LAYERS.items():
        weight = random.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)
        for role, array in {"weight": weight, "bias": np.zeros(shape[0])}.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), f"{name}_{role}"))
    onnx.checker.check_model(model, full_check=True)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--samples", type=int, default=60_000)
    arguments = parser.parse_args()

    (x, y), test = fashion.read("train"), fashion.read("t10k")
    np.savez_compressed(PICTURES, x=test[0][:PICTURES_SHIPPED], y=test[1][:PICTURES_SHIPPED])
    onnx.save(untrained(), MODEL)
    model = strop.load(MODEL, precision="float32")
    model.replace_head(fashion.LABELS)
    data = x[: arguments.samples], y[: arguments.samples]
    for epoch in strop.Trainer(model).fit(data, arguments.epochs, batch_size=50, validation=test):
        print(epoch)
    model.save(MODEL)


if __name__ == "__main__":
    main()
