"""Fuzz the TFLite reader, starting from the files that the tests make. It needs atheris.

python tests/tflite_fuzz.py FOLDER -max_total_time=120
"""

import io
import sys
from pathlib import Path

from strop.errors import StropError


def survives(data):
    """Whether the bytes open, give their graphs and save. Any error but a StropError is a fault."""
    from strop.formats.tflite import TfliteFile
    from strop.graph.types import TensorType

    try:
        file = TfliteFile(Path("fuzzed.tflite"), source=data)
        types = [TensorType(each.dtype, tuple(n or 1 for n in each.shape)) for each in file.inputs]
        file.graph(types)
        file.real_graph(types)
        file.write(io.BytesIO())
    except StropError:
        return False
    return True


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["strop.formats.tflite"]):
        import strop.formats.tflite  # noqa: F401
    from tflite_cases import CASES, make

    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    for name in CASES:
        make(name, folder / f"{name}.tflite")
    atheris.Setup(sys.argv, survives)
    atheris.Fuzz()
