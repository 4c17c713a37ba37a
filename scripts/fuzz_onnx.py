"""Fuzz the ONNX reader with atheris, starting from the files that the tests write.

    pip install atheris
    python scripts/fuzz_onnx.py FOLDER -max_total_time=120

Opening a file, building its graph and saving it may raise a StropError and nothing else. FOLDER keeps the inputs, and
any that fail. Other arguments go to libFuzzer.
"""

import contextlib
import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto

with atheris.instrument_imports(include=["strop"]):
    import strop.formats.onnx
    from strop.errors import StropError
    from strop.graph.types import TensorType

TESTS = Path(__file__).resolve().parents[1] / "tests" / "formats"
NUMBERS = [0, 1, -1, 2, 3, 7, 16, 100, 1 << 16, (1 << 31) - 1, -(1 << 31), 1 << 40, (1 << 63) - 1]
LARGEST_SEED = 1 << 14


def gather_seeds(corpus: Path) -> None:
    corpus.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        tests = [TESTS / f"test_onnx_{name}.py" for name in ("operators", "fused", "control", "weights")]
        subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-k", "not cpu", f"--basetemp={scratch}", *tests], check=False
        )
        for at, path in enumerate(Path(scratch).rglob("*.onnx")):
            if path.is_file() and path.stat().st_size < LARGEST_SEED:
                (corpus / str(at)).write_bytes(path.read_bytes())


def places(message: Message) -> list[tuple[Message, str]]:
    """Every field that is set, at any depth."""
    found = []
    for field, value in message.ListFields():
        found.append((message, field.name))
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                found += places(inner)
    return found


def changed(value: object, others: list[object], dice: random.Random) -> object:
    if isinstance(value, bytes) and value:
        at = dice.randrange(len(value))
        return value[:at] + dice.randbytes(1) + value[at + 1 :]
    return dice.choice(NUMBERS if isinstance(value, int | float) else [*others, ""])


def mutate(data: bytes, most: int, seed: int) -> bytes:
    """Changing bytes seldom gets past protobuf, so mostly change one field."""
    dice = random.Random(seed)
    with contextlib.suppress(DecodeError, IndexError, TypeError, ValueError):
        if dice.random() < 0.9:
            model = ModelProto.FromString(data)
            fields = places(model)
            holder, name = dice.choice(fields)
            value, others = getattr(holder, name), [getattr(each, key) for each, key in fields if key in (name, "name")]
            names: list[object] = [each for each in others if isinstance(each, str)]
            if dice.random() < 0.1 or isinstance(value, Message):
                holder.ClearField(name)
            elif isinstance(value, int | float | str | bytes):
                setattr(holder, name, changed(value, names, dice))
            elif isinstance(value[at := dice.randrange(len(value))], Message) or dice.random() < 0.2:
                del value[at]
            else:
                value[at] = changed(value[at], names, dice)
            return model.SerializeToString()[:most]
    return atheris.Mutate(data, most)


def main(folder: str, *options: str) -> None:
    corpus, path = Path(folder, "corpus"), Path(folder, "model.onnx")
    if not corpus.exists():
        gather_seeds(corpus)

    def read(data: bytes) -> None:
        path.write_bytes(data)
        with contextlib.suppress(StropError):
            file = strop.formats.onnx.OnnxFile(path)
            file.save(path)
            file.graph([TensorType(x.dtype, tuple(2 if n is None else n for n in x.shape)) for x in file.inputs])

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    limits = ["-timeout=10", "-rss_limit_mb=2048", f"-max_len={LARGEST_SEED}", f"-artifact_prefix={folder}/"]
    atheris.Setup([sys.argv[0], str(corpus), *limits, *options], read, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
