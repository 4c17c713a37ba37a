"""Settling a model's preprocessing, from the user's settings, the file's metadata and the input's shape."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from strop.data.images import ImagePreprocessing
from strop.data.preprocessing import VERSION, Preprocessing, require_choice
from strop.data.shapes import Slot, fitted, only_slot
from strop.data.sound import SoundPreprocessing
from strop.data.storage import reading
from strop.data.text import TextPreprocessing
from strop.errors import ShapeError, StropError

if TYPE_CHECKING:
    from strop.formats.base import TensorInfo

# A preset's name; JSON, or the path of a file of it or of a tokenizer.json; a dict of fields, which may have a
# "preset" among them; or the finished description.
Setting: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Preprocessing | None

KINDS: dict[str, type[Preprocessing]] = {
    each.kind: each for each in (ImagePreprocessing, SoundPreprocessing, TextPreprocessing)
}
PRESETS: dict[str, dict[str, Any]] = {
    "0..1": {"kind": "image", "mean": 0, "std": 255},
    "-1..1": {"kind": "image", "mean": 127.5, "std": 127.5},
    "0..255": {"kind": "image", "mean": 0, "std": 1},
    "imagenet": {"kind": "image", "mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375)},
    "caffe": {"kind": "image", "mean": (103.939, 116.779, 123.68), "std": 1, "channels": "BGR"},
    "waveform": {"kind": "sound", "features": "waveform"},
    "mlperf_kws": {"kind": "sound", "features": "mfcc", "normalize": True},
}
_ASK = {
    "image": (
        "the range of its pixels",
        "Set the preprocessing to the one it was trained with: 0..1 (most small models), -1..1 (MobileNet and "
        "Inception from TensorFlow), 0..255 (models that scale inside), imagenet (torchvision, timm) or caffe "
        '(BGR less the mean), or give {"mean": ..., "std": ...}.',
    ),
    "sound": (
        "what it takes of a sound",
        'Set the preprocessing to waveform (16 kHz), to mlperf_kws, or to settings such as {"features": "log_mel"}.',
    ),
    "text": ("its tokenizer", "Set the preprocessing to the path of the model's tokenizer.json."),
}


def preprocessing_from_json(text: str | bytes) -> Preprocessing:
    """The inverse of `Preprocessing.to_json`."""
    settings = _parsed(text)
    require_choice("The kind of preprocessing", kind := settings.pop("kind", None), KINDS)
    return _built(kind, settings)


def kind_of(path: str | os.PathLike[str]) -> str | None:
    """The kind of preprocessing that reads a file with this name."""
    suffix = Path(path).suffix.lower()
    return next((kind for kind, each in KINDS.items() if suffix in each.suffixes), None)


def preprocessing_for(
    inputs: Sequence[TensorInfo], kind: str, setting: Setting = None, declared: Setting = None
) -> Preprocessing:
    """The description for a model with these inputs, and data of `kind`: "image", "sound" or "text".

    `declared` is what the file says: the JSON that Strop stored in it, or a dict such as the "mean" and "std" of
    TFLite's metadata. The user's `setting` overrides it, field by field. Size and layout come from the inputs.
    """
    require_choice("The kind of data", kind, KINDS)
    given, known = settings_of(setting), settings_of(declared)
    if (other := given.pop("kind", kind)) != kind:
        raise StropError(f"The preprocessing is for {other} data, but this is {kind} data.")
    known = known if known.pop("kind", kind) == kind else {}
    if kind == "text":
        return _for_text(inputs, known | given)
    slot = only_slot({each.name: each.shape[1:] for each in inputs}, "input", f"A file of {kind} data")
    if kind == "sound":
        return _for_sound(slot, known | given)
    dtype = inputs[0].dtype.name
    if known.get("dtype", "float32") not in ("float32", dtype):  # stored for bytes, and converted since
        known = {name: value for name, value in known.items() if name not in ("mean", "std", "dtype")}
    if dtype in ("uint8", "int8") and "dtype" not in known:
        # Quantising maps the model's whole range onto the bytes, so the pixels go in as they are.
        known = {name: value for name, value in known.items() if name not in ("mean", "std")} | {"dtype": dtype}
    if given.keys() & {"mean", "std"}:
        known |= {"mean": 0, "std": 1, "dtype": "float32"}
    return _for_image(slot, known | given)


def settings_of(setting: Setting) -> dict[str, Any]:
    """The fields that a setting gives, with their "kind" if it tells."""
    if isinstance(setting, Preprocessing):
        return {"kind": setting.kind, **asdict(setting)}
    if setting is None or isinstance(setting, Mapping):
        settings = dict(setting or {})
    elif (text := os.fspath(setting)).lstrip().startswith("{"):
        settings = _parsed(text)
    elif text.lower().endswith(".json"):
        with reading(text):
            settings = _parsed(Path(text).read_bytes())
        if "model" in settings:
            return {"kind": "text", "tokenizer": json.dumps(settings)}
    else:
        settings = {"preset": text}
    if "preset" not in settings:
        return settings
    require_choice("The preprocessing", preset := settings.pop("preset"), PRESETS)
    return PRESETS[preset] | settings


def _parsed(text: str | bytes) -> dict[str, Any]:
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise StropError(f"The preprocessing is not valid JSON: {error}.") from error
    if not isinstance(settings, dict):
        raise StropError("The preprocessing must be a JSON object.")
    if "model" not in settings and (version := settings.pop("version", VERSION)) != VERSION:
        raise StropError(f"The preprocessing has version {version!r}, not {VERSION}.", remedy="Update Strop.")
    return settings


def _built(kind: str, settings: Mapping[str, Any]) -> Preprocessing:
    for name in settings:
        require_choice(f"A setting for {kind} data", name, [each.name for each in fields(KINDS[kind])])
    try:
        return KINDS[kind](**settings)
    except (TypeError, ValueError) as error:
        raise StropError(f"The settings for {kind} data are not valid: {error}.") from error


def _unknown(kind: str) -> StropError:
    what, remedy = _ASK[kind]
    return StropError(f"The model does not say {what}, and a wrong guess would spoil every result.", remedy=remedy)


def _for_image(slot: Slot, settings: dict[str, Any]) -> Preprocessing:
    dim = tuple(slot.dim or ())
    if len(dim) == 3 and (dim[2] in (1, 3) or dim[0] in (1, 3)):
        layout = "NHWC" if dim[2] in (1, 3) else "NCHW"
    elif len(dim) == 2:
        layout = "NHW"
    else:
        raise ShapeError(f"{slot.name!r} takes samples of shape {list(dim)}, which are not grey or colour pictures.")
    lengths = dict(zip(str(settings.get("layout", layout))[1:], dim, strict=False))
    channels = "RGB" if lengths.get("C") == 3 else "grey"
    settings = {
        "layout": layout,
        "height": lengths.get("H"),
        "width": lengths.get("W"),
        "channels": channels,
    } | settings
    if settings["height"] is None or settings["width"] is None:
        raise StropError(
            f"{slot.name!r} takes pictures of any size.",
            remedy='Choose one in the preprocessing, such as {"preset": "0..1", "height": 224, "width": 224}.',
        )
    if not settings.keys() & {"mean", "std", "dtype"}:
        raise _unknown("image")
    steps = _built("image", settings)
    assert isinstance(steps, ImagePreprocessing)
    if fitted(steps.shape, slot) != steps.shape:
        raise ShapeError(f"{slot.name!r} takes samples of shape {list(dim)}, but the layout is {steps.layout}.")
    return steps


def _for_sound(slot: Slot, settings: dict[str, Any]) -> Preprocessing:
    if "features" not in settings:
        raise _unknown("sound")
    dim = tuple(slot.dim or ())
    if settings["features"] == "waveform" and None not in dim:
        settings.setdefault("samples", int(np.prod(np.array(dim))))
    steps = _built("sound", settings | {"shape": None})
    assert isinstance(steps, SoundPreprocessing)
    shape = steps.plain_shape if len(dim) > 1 else (int(np.prod(steps.plain_shape)),)
    return replace(steps, shape=fitted(shape, slot))


def _for_text(inputs: Sequence[TensorInfo], settings: dict[str, Any]) -> Preprocessing:
    if "tokenizer" not in settings:
        raise _unknown("text")
    if not str(settings["tokenizer"]).lstrip().startswith("{"):
        with reading(settings["tokenizer"]):
            settings["tokenizer"] = Path(settings["tokenizer"]).read_text("utf-8-sig")
    words = {"mask": "mask", "type": "types", "segment": "types", "position": "positions"}
    roles = [next((role for word, role in words.items() if word in each.name.lower()), "ids") for each in inputs]
    if len(settings.setdefault("roles", roles)) != len(inputs) or list(settings["roles"]).count("ids") != 1:
        raise StropError(
            f"Cannot tell what the inputs {[each.name for each in inputs]} take of a text.",
            remedy='List their roles in the preprocessing, such as {"roles": ["ids", "mask", "types"]}.',
        )
    if inputs[0].shape[-1:] not in ((), (None,)):
        settings.setdefault("length", inputs[0].shape[-1])
    steps = _built("text", settings)
    assert isinstance(steps, TextPreprocessing)
    for each in inputs:
        if each.shape[1:] not in ((None,), (steps.length,)):
            raise ShapeError(f"{each.name!r} has shape {list(each.shape)}, so cannot take {steps.length} tokens.")
    return steps
