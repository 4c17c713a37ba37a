"""The page on TFLite is true."""

import re
import shutil
from pathlib import Path

from onnx_models import corpus_model

import strop

PAGE = (Path(__file__).resolve().parents[2] / "docs/tflite.md").read_text(encoding="utf-8")


def test_example_runs(tmp_path, monkeypatch):
    shutil.copy(corpus_model("mlperf_kws_int8.tflite"), tmp_path / "kws.tflite")
    monkeypatch.chdir(tmp_path)
    exec(re.findall(r"^```python\n(.*?)^```", PAGE, re.M | re.S)[0], {})
    assert strop.load("kws-tuned.tflite").labels == ["quiet", "alarm"]
