"""What is measured. Only data lives here, so that any process can import it without PyTorch."""

from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "build" / "benchmarks"


@dataclass(frozen=True)
class Workload:
    """A classifier and the batch it is trained on. `name` is also its builder's name in `models.<suite>`."""

    name: str
    suite: str
    sample: tuple[int, ...]
    batch: int
    classes: int
    # For the agreement check: large enough to move the loss, small enough that rounding errors do not grow.
    sgd_rate: float
    # If set, a sample is token ids below this number; otherwise it is float32.
    vocabulary: int | None = None

    def path(self, suffix: str) -> Path:
        """One of its files: `.onnx` (batch fixed at 1), `.free.onnx` (any batch), `.npz` (`x`, `y`), `.pt` (module)."""
        return FOLDER / f"{self.name}{suffix}"


WORKLOADS = (
    Workload("mlp", "core", (640,), batch=32, classes=10, sgd_rate=3e-3),
    Workload("lenet", "core", (1, 28, 28), batch=32, classes=10, sgd_rate=2e-4),
    Workload("dscnn", "core", (1, 49, 10), batch=32, classes=12, sgd_rate=1e-3),
    Workload("resnet8", "core", (3, 32, 32), batch=32, classes=10, sgd_rate=1e-3),
    Workload("lstm", "core", (128, 9), batch=32, classes=6, sgd_rate=1e-2),
    Workload("mobilenetv2", "core", (3, 224, 224), batch=8, classes=1000, sgd_rate=1e-4),
    Workload("resnet18", "core", (3, 224, 224), batch=8, classes=1000, sgd_rate=1e-4),
    Workload("encoder", "core", (128,), batch=8, classes=10, sgd_rate=1e-4, vocabulary=30522),
    Workload("efficientnet", "breadth", (3, 97, 97), batch=11, classes=37, sgd_rate=1e-4),
    Workload("dilated", "breadth", (3, 45, 61), batch=7, classes=19, sgd_rate=1e-3),
    Workload("tcresnet", "breadth", (40, 101), batch=25, classes=35, sgd_rate=1e-3),
    Workload("groupnorm", "breadth", (3, 51, 51), batch=13, classes=21, sgd_rate=1e-3),
    Workload("gru", "breadth", (75, 13), batch=19, classes=11, sgd_rate=1e-2),
    Workload("vit", "breadth", (3, 56, 56), batch=9, classes=43, sgd_rate=1e-3),
    Workload("squeezenet", "unseen", (3, 111, 111), batch=10, classes=23, sgd_rate=1e-4),
    Workload("resnext", "unseen", (3, 75, 75), batch=12, classes=17, sgd_rate=1e-4),
    Workload("convnext", "unseen", (3, 80, 80), batch=6, classes=29, sgd_rate=1e-4),
    Workload("mixer", "unseen", (3, 60, 60), batch=21, classes=13, sgd_rate=1e-4),
    Workload("wavenet", "unseen", (6, 450), batch=14, classes=9, sgd_rate=1e-3),
    Workload("bilstm", "unseen", (57,), batch=24, classes=5, sgd_rate=1e-2, vocabulary=7000),
)
