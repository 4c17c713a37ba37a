"""Small model files written in ONNX's text syntax, and ONNX Runtime as their judge."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx_models import normal


def write(folder: Path, graph: str, **stored: np.ndarray) -> Path:
    """`graph` is a signature and a body. `stored` become its initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> model {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in stored.items())
    path = folder / f"model{len(list(folder.iterdir()))}.onnx"
    onnx.save(model, path)
    return path


def judge(path: Path, *inputs: np.ndarray) -> list[np.ndarray]:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {info.name: x for info, x in zip(session.get_inputs(), inputs, strict=True)})


def classifier(folder: Path, batch: int | str = 1, ending: str = "Softmax") -> Path:
    """From [batch, 2, 2] to three classes, through two layers. With a fixed batch, its Reshape is a constant."""
    return write(
        folder,
        f"""(float[{batch}, 2, 2] x) => (float[{batch}, 3] y) {{
            flat = Reshape(x, row)
            a = Gemm(flat, w1, b1)
            h = Tanh(a)
            logits = Gemm(h, w2, b2)
            y = {ending}(logits)
        }}""",
        row=np.array([batch if isinstance(batch, int) else -1, 4]),
        w1=normal(4, 5),
        b1=normal(5),
        w2=normal(5, 3),
        b2=normal(3),
    )


def samples(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs for `classifier`, with labels that it can learn."""
    x = normal(count, 2, 2, seed=1)
    return x, x.reshape(count, 4)[:, :3].argmax(1)
