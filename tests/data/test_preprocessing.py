"""Pictures and sounds become the numbers that models were trained on."""

import io
import os
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from strop import StropError
from strop.data import ImagePreprocessing, SoundPreprocessing, preprocessing_for, preprocessing_from_json
from strop.formats.base import TensorInfo

MODELS = Path(os.environ.get("STROP_CORPUS", Path(__file__).resolve().parents[3] / "shared/data")) / "models"


def inputs(*shape, dtype=np.float32):
    return [TensorInfo("in", np.dtype(dtype), (None, *shape))]


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    file.seek(0)
    return file


def wav(samples, rate=16000, kind="<i2", extensible=False):
    samples = samples.reshape(len(samples), -1)
    code, width = (3 if "f" in kind else 1), int(kind[-1])
    if kind == "<i3":
        data = (samples * 2**31).astype("<i4").view("u1").reshape(-1, 4)[:, 1:].tobytes()
    else:
        data = (samples if code == 3 else samples * 2 ** (8 * width - 1) + 128 * (width == 1)).astype(kind).tobytes()
    block = width * samples.shape[1]
    header = struct.pack(
        "<HHIIHH", 0xFFFE if extensible else code, samples.shape[1], rate, rate * block, block, 8 * width
    )
    header += struct.pack("<HHIH14x", 22, 8 * width, 0, code) * extensible
    chunks = [(b"LIST", b"odd"), (b"fmt ", header), (b"data", data)]
    body = b"WAVE" + b"".join(
        name + struct.pack("<I", len(part)) + part + b"\0" * (len(part) % 2) for name, part in chunks
    )
    return io.BytesIO(b"RIFF" + struct.pack("<I", len(body)) + body)


@pytest.mark.parametrize(
    ("image", "kind", "pixel"),
    [
        (Image.new("L", (9, 5), 77), "PNG", [77] * 3),
        (Image.new("1", (9, 5), 1), "BMP", [255] * 3),
        (Image.new("I;16", (9, 5), 257 * 77), "PNG", [77] * 3),
        (Image.new("I;16", (9, 5), 257 * 77), "PPM", [77] * 3),
        (Image.new("I;16B", (9, 5), 257 * 77), "TIFF", [77] * 3),
        (Image.new("RGBA", (9, 5), (10, 20, 30, 255)), "PNG", [10, 20, 30]),
        (Image.new("RGBA", (9, 5), (10, 20, 30, 0)), "PNG", [255] * 3),
        (Image.new("LA", (9, 5), (0, 51)), "PNG", [204] * 3),
        (Image.new("RGB", (9, 5), (10, 20, 30)).quantize(), "GIF", [10, 20, 30]),
        (Image.new("CMYK", (90, 50), (255, 0, 0, 0)), "JPEG", [0, 255, 255]),
    ],
)
def test_pixel_formats(image, kind, pixel):
    np.testing.assert_array_equal(ImagePreprocessing(4, 6).load(saved(image, kind)), np.broadcast_to(pixel, (4, 6, 3)))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_exif_rotation(kind, orientation, turns):
    upright = np.add.outer(np.arange(64) * 3, np.arange(128) // 2).astype(np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    found = ImagePreprocessing(8, 16).load(saved(Image.fromarray(np.rot90(upright, turns)), kind, exif=exif))
    assert np.abs(found[..., 0] - upright.reshape(8, 8, 16, 8).mean((1, 3))).max() < 5


def test_a_description_for_bytes_does_not_settle_a_float_model():
    stored = ImagePreprocessing(8, 8, dtype="uint8").to_json()
    with pytest.raises(StropError, match="range of its pixels"):
        preprocessing_for(inputs(8, 8, 3), "image", None, stored)


def test_crop_takes_the_middle():
    stripes = Image.fromarray(np.array([[0, 0, 9, 9, 0, 0]] * 2, np.uint8))
    assert ImagePreprocessing(2, 2, channels="grey", resize="crop").load(saved(stripes)).ravel().tolist() == [9] * 4


@pytest.mark.parametrize(
    ("model", "setting", "declared", "expected"),
    [
        (inputs(2, 2, 3), "0..1", None, [1, 0.2, 0]),
        (inputs(3, 2, 2), "imagenet", None, [(1 - 0.485) / 0.229, (0.2 - 0.456) / 0.224, -0.406 / 0.225]),
        (inputs(2, 2, 3), "caffe", None, [-103.939, 51 - 116.779, 255 - 123.68]),
        (inputs(2, 2, 3), None, {"mean": [127.5], "std": [127.5]}, [1, -0.6, -1]),
        (inputs(2, 2, 3), '{"std": 51}', {"mean": 127.5, "std": 127.5}, [5, 1, 0]),
        (inputs(2, 2, 3, dtype=np.uint8), None, {"mean": 127.5, "std": 127.5}, [255, 51, 0]),
        (inputs(2, 2, 3, dtype=np.int8), None, None, [127, -77, -128]),
        (inputs(2, 2, 3, dtype=np.int8), "0..1", None, [1, 0.2, 0]),
        (inputs(2, 2, 3, dtype=np.int8), None, {"dtype": "uint8"}, [127, -77, -128]),
        (inputs(2, 2), "0..255", None, [106]),
        (inputs(3, None, None), {"preset": "0..1", "height": 2, "width": 2}, None, [1, 0.2, 0]),
    ],
)
def test_scaling(model, setting, declared, expected):
    steps = preprocessing_for(model, "image", setting, declared)
    (x,) = steps(saved(Image.new("RGB", (5, 5), (255, 51, 0))))
    assert x.shape == (1, *(n or 2 for n in model[0].shape[1:]))
    np.testing.assert_allclose((x[0, :, 0, 0] if x.shape[1] == 3 else x[0, 0, 0]), expected, atol=1e-5)
    assert preprocessing_from_json(steps.to_json()) == steps == preprocessing_for(model, "image", None, steps.to_json())


@pytest.mark.parametrize(
    ("model", "kind", "setting", "message"),
    [
        (inputs(8, 8, 3), "image", None, r"range of its pixels.*0\.\.1.*-1\.\.1.*0\.\.255.*imagenet"),
        (inputs(8, 8, 3), "image", "unit", "must be one of"),
        (inputs(8, 8, 3), "image", "mlperf_kws", "is for sound"),
        (inputs(8, 8, 3), "image", {"std": 1, "height": 9}, "takes samples of shape"),
        (inputs(8, 8, 3), "image", {"std": "x"}, "not valid"),
        (inputs(8, 8, 3), "image", {"std": 1, "colour": 1}, "not 'colour'"),
        (inputs(8, 8, 3), "image", '{"version": 2}', "Update Strop"),
        (inputs(8, 8, 3), "image", '{"std": ', "not valid JSON"),
        (inputs(None, None, 3), "image", "0..1", "any size"),
        (inputs(49, 10, 1), "sound", None, "mlperf_kws"),
        (inputs(10, 49), "sound", "mlperf_kws", "takes samples of shape"),
    ],
)
def test_settings_that_are_missing_or_wrong(model, kind, setting, message):
    with pytest.raises(StropError, match=message):
        preprocessing_for(model, kind, setting)


@pytest.mark.parametrize("kind", ["<u1", "<i2", "<i3", "<i4", "<f4", "<f8"])
@pytest.mark.parametrize("extensible", [False, True])
def test_wav_encodings(kind, extensible):
    stereo = np.array([[0.5, 0.25], [-0.5, -1], [0, 0.5]])
    found = SoundPreprocessing(samples=4).load(wav(stereo, kind=kind, extensible=extensible))
    assert found.tolist() == [0.375, -0.75, 0.25, 0]


@pytest.mark.parametrize("rate", [8000, 22050, 44100, 48000])
def test_resampling_keeps_tones_and_does_not_alias(rate):
    def tone(hertz, rate):
        return 0.4 * np.sin(2 * np.pi * hertz * np.arange(rate) / rate)

    found = SoundPreprocessing().load(wav(tone(440, rate) + tone(10000, rate) * (rate > 20000), rate))
    np.testing.assert_allclose(found[500:-500], tone(440, 16000)[500:-500], atol=1e-3)


def test_the_loudest_part_of_a_long_clip_is_taken():
    assert SoundPreprocessing(samples=2).load(wav(np.array([0, 0.125, 0, 0.5, 0.25, 0]))).tolist() == [0.5, 0.25]


def test_a_cut_clip_is_refused_and_silence_is_finite():
    steps = preprocessing_for(inputs(49, 10, 1), "sound", "mlperf_kws")
    assert preprocessing_from_json(steps.to_json()) == steps
    assert np.isfinite(steps(wav(np.zeros(100)))[0]).all()
    with pytest.raises(StropError, match="cut short"):
        steps(io.BytesIO(wav(np.zeros(100)).read()[:-9]))


@pytest.mark.skipif(not MODELS.exists(), reason="needs the models in STROP_CORPUS")
@pytest.mark.parametrize(
    ("model", "file", "kind", "setting", "label", "least"),
    [
        ("mlperf_kws_float", "yes.wav", "sound", "mlperf_kws", 9, 0.9985),
        ("mlperf_kws_float", "silence.wav", "sound", "mlperf_kws", 10, 0.9),
        ("mlperf_vww_float", "grace_hopper.jpg", "image", "0..1", 1, 0.8),
        ("mnist_lstm_float", "digit_7.png", "image", "0..1", 7, 0.9),
        ("mobilenet_v1_025_uint8", "burger.jpg", "image", None, 934, 128),
    ],
)
def test_real_models_in_litert(model, file, kind, setting, label, least):
    from ai_edge_litert.interpreter import Interpreter

    judge = Interpreter(str(MODELS / f"{model}.tflite"))
    judge.allocate_tensors()
    (wanted,) = judge.get_input_details()
    steps = preprocessing_for(inputs(*wanted["shape"][1:].tolist(), dtype=wanted["dtype"]), kind, setting)
    judge.set_tensor(wanted["index"], *steps(MODELS / file))
    judge.invoke()
    assert judge.get_tensor(judge.get_output_details()[0]["index"])[0, label] >= least
