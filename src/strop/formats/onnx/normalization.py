"""How inputs are normalised, kept in the model's metadata as JSON: {name: {"mean": [...], "deviation": [...]}}."""

import json
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import ModelProto

from strop.formats.base import Normalization, TensorInfo
from strop.graph.types import FLOAT32

_KEY = "normalization"


def write_normalization(model: ModelProto, inputs: Sequence[TensorInfo], given: Mapping[int, Normalization]) -> None:
    if given:
        named = {inputs[at].name: {key: x.tolist() for key, x in each._asdict().items()} for at, each in given.items()}
        model.metadata_props.add(key=_KEY, value=json.dumps(named, ensure_ascii=False))


def read_normalization(model: ModelProto, inputs: Sequence[TensorInfo]) -> dict[int, Normalization]:
    text = next((entry.value for entry in model.metadata_props if entry.key == _KEY), "{}")
    try:
        named = json.loads(text)
        return {
            at: Normalization(*(np.array(named[info.name][key], FLOAT32) for key in Normalization._fields))
            for at, info in enumerate(inputs)
            if info.name in named
        }
    except (KeyError, TypeError, ValueError):  # another program uses the key in its own way
        return {}
