"""The benchmarks run, at a size that says nothing about speed; and so do the page's examples."""

import re
import sys
from pathlib import Path

import onnx
import pytest
from served_models import dense

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT)])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").write_bytes(dense())
    return tmp_path / "model.onnx"


def test_every_way_of_calling_gets_the_right_answer(model):
    from benchmarks.serving.compare import MEASURES, compare

    assert compare(["strop"], [model, model], [1], rounds=1, seconds=0.01).keys() == MEASURES.keys()


def test_the_pages_examples(model, capsys):
    page = (ROOT / "docs" / "serving.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)), {})
    assert "'h'" in capsys.readouterr().out


def test_a_short_soak(model):
    from benchmarks.serving.soak import soak

    single = onnx.load(model)
    del single.graph.output[0]
    onnx.save(single, model)
    report = soak(model, seconds=2, clients=4, threads=1)
    assert report["requests"] and (report["failed"], report["wrong"]) == (0, 0)
