"""What inference is timed on: the exported workloads, and other people's files from the folder STROP_CORPUS."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import strop
from benchmarks.results import TOLERANCE
from benchmarks.workloads import ROOT, WORKLOADS, Workload

CORPUS = Path(os.environ.get("STROP_CORPUS", ROOT.parent / "shared" / "data")) / "models"

# Runtimes round 8-bit and bfloat16 arithmetic differently. The tests hold the exact bounds; this catches nonsense.
COARSE = 0.1

TFLITE = """mlperf_ad_float mlperf_kws_float mlperf_resnet8_float mlperf_vww_float face_detection_short_fp16
deeplabv3_257_float mlperf_ad_int8 mlperf_kws_int8 mlperf_resnet8_int8 mlperf_vww_int8 ssd_mobilenet_v1_uint8"""
OTHER_TFLITE = """micro_speech_int8 hello_world_int8 mnist_lstm_float mnist_lstm_int8 mobilenet_v1_025_uint8
movie_review_text dilated_conv face_detection_full_sparse selfie_segmentation_fp16 hand_recrop dtln_1_dynamic_range
wakeword_okay_nabu_int8"""
OTHER_ONNX = (
    "mnist_cntk ultraface_slim_320 yunet_s_dynamic silero_vad_16k ppocr_cls basic_pitch dtln_1 mobilenet_v2_quant"
)

ROUNDED = ("mlperf_kws_float", "dtln_1_dynamic_range", "mobilenet_v2_quant")
# For the first input, where the file leaves more than the batch free.
SHAPES = {
    "dilated_conv": (1, 64, 64, 3),
    "yunet_s_dynamic": (1, 3, 160, 160),
    "silero_vad_16k": (1, 576),
    "ppocr_cls": (1, 3, 48, 192),
}


@dataclass(frozen=True)
class Sample:
    name: str
    suite: str
    model: Path
    batch: int = 1
    workload: Workload | None = None
    tolerance: float = TOLERANCE
    options: Mapping[str, str] = field(default_factory=dict)  # For every side that takes them.

    def inputs(self) -> tuple[np.ndarray, ...]:
        if self.workload:
            with np.load(self.workload.path(".npz")) as data:
                return (data["x"][np.arange(self.batch) % self.workload.batch],)
        random, arrays = np.random.default_rng(0), []
        for at, (name, dtype, declared) in enumerate(strop.load(self.model).inputs):
            shape = SHAPES[self.name] if self.name in SHAPES and not at else [n or 1 for n in declared]
            values = random.uniform(-1, 1, shape) if dtype.kind == "f" else random.integers(100, size=shape)
            arrays.append(np.asarray(16000 if name == "sr" else values, dtype))
        return tuple(arrays)


def _samples() -> Iterator[Sample]:
    core = [workload for workload in WORKLOADS if workload.suite == "core"]
    yield from (Sample(each.name, each.suite, each.path(".onnx"), 1, each) for each in core)
    for suite, names, suffix in (
        ("tflite", TFLITE, ".tflite"),
        ("other", OTHER_TFLITE, ".tflite"),
        ("other", OTHER_ONNX, ".onnx"),
    ):
        for name in names.split():
            yield Sample(name, suite, CORPUS / (name + suffix), tolerance=COARSE if name in ROUNDED else TOLERANCE)
    yield from (Sample(each.name, "batch32", each.path(".free.onnx"), 32, each) for each in core)
    for each in core:
        yield Sample(each.name, "bfloat16", each.path(".onnx"), 1, each, COARSE, {"precision": "bfloat16"})


SAMPLES = tuple(_samples())
