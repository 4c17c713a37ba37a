"""What each element does to frames, judged by NumPy."""

import wave
from pathlib import Path

import numpy as np
import pytest
from onnx_models import make_model, node, normal, write
from PIL import Image
from streams import firsts, mean_model, play, read_video, tensors, through, write_video

from strop import StropError
from strop.pipeline import Pipeline, register_custom_filter, register_custom_if
from strop.pipeline.elements.converter import Window

PIXELS = np.random.default_rng(0).integers(0, 256, (1, 4, 5, 3), np.uint8)
REALS = normal(1, 4, 5, 3)


def counting(count, *shape):
    return [np.full(shape or (1,), n, np.float32) for n in range(count)]


@pytest.mark.parametrize(
    ("mode", "option", "x", "expected"),
    [
        ("typecast", "int32", np.float32([-1.9, 2.9]), np.int32([-1, 2])),
        ("arithmetic", "typecast:float32,add:-127.5,div:127.5", PIXELS, (PIXELS - np.float32(127.5)) / 127.5),
        ("arithmetic", "typecast:int8,add:-128", PIXELS, (PIXELS.astype(int) - 128).astype(np.int8)),
        ("arithmetic", "div:2,mul:3", np.int32([-7, 7]), np.int32([-9, 9])),
        ("arithmetic", "per-channel:true@0,add:1@2,mul:2", REALS, (REALS + np.float32([0, 0, 1])) * 2),
        ("arithmetic", "per-channel:true@2,mul:0@1", REALS, REALS * np.float32([1, 0, 1, 1])[:, None, None]),
        ("transpose", "1:2:0:3", PIXELS, PIXELS.transpose(0, 3, 1, 2)),
        ("transpose", "1:0:2:3", REALS[0, 0], REALS[0, 0].T),
        ("dimchg", "0:2", PIXELS, PIXELS.transpose(0, 3, 1, 2)),
        ("dimchg", "2:0", PIXELS, PIXELS.transpose(0, 2, 3, 1)),
        ("stand", "default", REALS, abs(REALS - REALS.mean()) / REALS.std()),
        ("stand", "dc-average:float64,per-channel:true", PIXELS, PIXELS - PIXELS.mean((0, 1, 2))),
        ("clamp", "-5:100", PIXELS, np.minimum(PIXELS, 100)),
        ("padding", "left:1,bottom:2", PIXELS, np.pad(PIXELS, [(0, 0), (0, 0), (0, 2), (1, 0)])),
        ("padding", "left:1,bottom:2,layout:NHWC", PIXELS, np.pad(PIXELS, [(0, 0), (0, 2), (1, 0), (0, 0)])),
    ],
)
def test_transforms(mode, option, x, expected):
    ((y,),) = through(f"tensor_transform mode={mode} option={option}", x)
    np.testing.assert_allclose(y, expected, atol=1e-6, strict=True)


@pytest.mark.parametrize("seed", range(30))
def test_windows_are_slices_of_the_whole(seed):
    random = np.random.default_rng(seed)
    (length, hop), whole = random.integers(1, 12, 2), normal(2, 60)
    cuts = [0, *np.sort(random.integers(0, 60, 12)), 60]
    window = Window(1, length, hop)
    found = [each for a, b in zip(cuts, cuts[1:], strict=False) for each in window.feed(whole[:, a:b], 10 * a, 10)]  # noqa: RUF007
    assert [time for _, time in found] == list(range(0, 10 * (61 - length), 10 * hop))
    assert all(np.array_equal(x, whole[:, time // 10 :][:, :length]) for x, time in found)


def test_an_aggregator_makes_batches_and_splits_them(tmp_path):
    mean_model(tmp_path, normal(1, 2), [1])
    out = through(
        """tensor_aggregator frames-out=3 frames-flush=2 ! tensor_filter model=mean.onnx
        ! tensor_aggregator frames-in=3""",
        *counting(5, 1, 2),
    )
    assert firsts(out) == [[0], [1], [2], [2], [3], [4]]


@pytest.mark.parametrize(
    ("element", "expected"),
    [
        ("tensor_mux sync-mode=nosync", [[0, 0], [1, 1], [2, 2]]),
        ("tensor_mux", [[0, 0], [3, 1], [6, 2]]),
        ("tensor_mux sync-mode=basepad sync-option=1", [[0, 0], [3, 1], [6, 2]]),
        ("tensor_mux sync-mode=basepad", [[n, min((n + 1) // 3, 2)] for n in range(10)]),
        ("tensor_mux sync-mode=basepad sync-option=0:1000", [[n, min(n // 3, 2)] for n in range(10)]),
        ("tensor_merge mode=linear option=0", [[0, 0], [1, 1], [2, 2]]),
    ],
)
def test_joining(element, expected):
    out = play(
        f"""{element} name=m ! tensor_sink name=out
        appsrc name=a ! {tensors(1, rate="30/1")} ! m.  appsrc name=b ! {tensors(1, rate="10/1")} ! m.""",
        a=counting(10),
        b=counting(3),
    )["out"]
    assert [np.concatenate(frame).tolist() for frame in out] == expected


def test_refresh_reuses_the_last_frames():
    with Pipeline("tensor_mux name=m sync-mode=refresh ! appsink name=out appsrc name=a ! m. appsrc name=b ! m.") as p:
        p.start()
        frames = iter(p.sink("out"))
        p.source("a").push(0)
        for name, value, expected in [("b", 1, [0, 1]), ("b", 2, [0, 2]), ("a", 3, [3, 2])]:
            p.source(name).push(value)
            assert list(next(frames)) == expected


def test_a_branch_that_skips_frames_does_not_hold_up_its_join():
    out = through(
        """tee name=t ! queue max-size-buffers=2 ! tensor_mux name=m
        t. ! queue max-size-buffers=2 ! tensor_if operator=GE supplied-value=398 ! m.  m.""",
        *counting(400),
        rate="30/1",
    )
    assert [np.concatenate(frame).tolist() for frame in out] == [[398, 398], [399, 399]]


def test_split_and_pick():
    out = play(
        f"""appsrc name=a ! {tensors(6)} ! tensor_split name=s tensorseg=1,2,3 tensorpick=2,0+1
        s.src_0 ! appsink name=x  s.src_1 ! tensor_demux tensorpick=1:0 ! appsink name=y""",
        a=[range(6)],
    )
    assert firsts(out["x"]) == [[3, 4, 5]] and [each.tolist() for each in out["y"][0]] == [[1, 2], [0]]


def test_crops_go_through_a_model_with_free_axes(tmp_path):
    nodes = [node("ReduceMean", "x", "y", axes=[1, 2], keepdims=0)]
    write(make_model(nodes, {"x": [1, "h", "w", 3]}, {"y": [1, 3]}), tmp_path)
    out = play(
        f"""tensor_crop name=c ! tee name=t ! appsink name=crops
        t. ! tensor_filter model=model.onnx input-combination=1 ! appsink name=means
        appsrc name=raw ! {tensors("3:5:4:1")} ! c.raw  appsrc name=info ! c.info""",
        raw=[REALS] * 2,
        info=[[[0, 0, 1, 1], [3, 1, 9, 2]], np.zeros((0, 4))],
    )
    assert [each.shape for each in out["crops"][0]] == [(1, 1, 1, 3), (1, 2, 2, 3)]
    np.testing.assert_allclose(firsts(out["means"]), REALS[:, 1:3, 3:].mean((1, 2)), rtol=1e-5)


def test_conditions():
    register_custom_if("odd", lambda data: data[0][0] % 2)
    out = play(
        f"""appsrc name=a ! {tensors(1)} ! tensor_if name=c compared-value=CUSTOM compared-value-option=odd
        else=PASSTHROUGH  c.src_0 ! appsink name=odd  c.src_1 ! tensor_if compared-value=TENSOR_AVERAGE_VALUE
        operator=NOT_IN_RANGE_INCLUSIVE supplied-value=2,4 ! appsink name=even""",
        a=counting(7),
    )
    assert (firsts(out["odd"]), firsts(out["even"])) == ([[1], [3], [5]], [[0], [6]])


@pytest.mark.parametrize(("rate", "expected"), [("10/1", [0, 3]), ("60/1", [0, 0, 1, 1, 2, 2, 3, 3])])
def test_rates(rate, expected):
    assert np.ravel(firsts(through(f"tensor_rate framerate={rate}", *counting(4), rate="30/1"))).tolist() == expected


def test_a_slot_feeds_state_back():
    register_custom_filter("sum", lambda data: data[0] + data[1], outputs=[("", "float32", [1])])
    out = play(
        f"""appsrc name=a ! {tensors(1, rate="30/1")} ! tensor_mux name=m
        ! tensor_filter framework=custom-easy model=sum
        ! tee name=t ! tensor_sink name=out  t. ! tensor_reposink slot-index=1
        tensor_reposrc slot-index=1 caps={tensors(1)} ! m.""",
        a=counting(5),
    )
    assert firsts(out["out"]) == [[0], [1], [3], [6], [10]]


def test_an_output_selector():
    with Pipeline("appsrc name=a ! output-selector name=s ! appsink name=x  s. ! appsink name=y") as pipeline:
        pipeline.sink("x").listen(lambda _: pipeline.switch("s").select("src_1"))
        for value in range(3):
            pipeline.source("a").push(value)
        pipeline.source("a").end()
        pipeline.start()
        assert firsts(pipeline.sink("y")) == [[1], [2]] and pipeline.node("s")["active-pad"] == "src_1"


def test_a_data_repository_is_written_and_read():
    samples = [(np.float32([n, n]), np.uint8([n])) for n in range(20)]
    play(f"appsrc name=a ! {tensors('2.1', 'float32.uint8')} ! datareposink location=a.dat json=a.json", a=samples)
    assert Path("a.dat").read_bytes() == b"".join(x.tobytes() for sample in samples for x in sample)
    source = "datareposrc location=a.dat json=a.json start-sample-index=5 epochs=2 tensors-sequence=1"
    order = np.reshape(firsts(play(f"{source} ! appsink name=out")["out"]), (2, 15))
    assert (np.sort(order) == np.arange(5, 20)).all() and (order[0] != order[1]).any()
    raw = "filesrc location=a.dat blocksize=7 ! tensor_converter input-dim=2,1 input-type=float32,uint8"
    assert firsts(play(f"{raw} ! appsink name=out")["out"]) == [[n, n] for n in range(20)]
    Path("a.dat").write_bytes(Path("a.dat").read_bytes()[:-1])
    for description, message in ((source, "179 bytes"), (raw, "ends with 8 bytes")):
        with pytest.raises(StropError, match=message):
            play(f"{description} ! fakesink")


def test_text_is_padded():
    out = play("appsrc name=a ! text/x-raw,format=utf8 ! tensor_converter input-dim=4 ! appsink name=out", a=["é"])
    assert firsts(out["out"]) == [[0xC3, 0xA9, 0, 0]]


def test_sources_adopt_a_models_input(tmp_path):
    mean_model(tmp_path, np.zeros((1, 6, 10, 1), np.uint8), [1, 2], "grey.onnx")
    mean_model(tmp_path, np.zeros((1, 100), np.int16), [1], "sound.onnx")
    for source, model, expected in [
        ("videotestsrc pattern=red num-buffers=1 ! tensor_converter", "grey", 76),
        (
            "videotestsrc pattern=white num-buffers=1 ! video/x-raw,format=I420 ! videoconvert ! tensor_converter",
            "grey",
            255,
        ),
        ("audiotestsrc wave=square freq=1 num-buffers=1 ! tensor_converter", "sound", 26214),
    ]:
        out = play(f"{source} ! tensor_filter model={model}.onnx ! appsink name=out")["out"]
        assert out[0][0].item() == pytest.approx(expected, abs=1)


def test_decoded_frames_stay_as_they_were():
    write_video("a.mp4", [np.full((32, 48, 3), 10 * n, np.uint8) for n in range(24)])
    out = play("filesrc location=a.mp4 ! decodebin ! videoscale ! video/x-raw,format=BGR,width=30 ! appsink name=out")
    assert out["out"][0][0].shape == (20, 30, 3)
    np.testing.assert_allclose([frame[0].mean() for frame in out["out"]], 10 * np.arange(24), atol=3)


@pytest.mark.parametrize(("space", "extent"), [(1, 1), (5, 1), (1, 2)])  # BT.709 and BT.601; limited and full range
def test_shrinking_keeps_colours(space, extent):
    import av

    from strop.pipeline.caps import VIDEO, Caps
    from strop.pipeline.formats import Scaler

    colours = np.full((64, 64, 3), (220, 40, 90), np.uint8)
    picture = av.VideoFrame.from_ndarray(colours, "rgb24")
    picture = picture.reformat(format="yuv420p", dst_colorspace=space, dst_color_range=extent)
    for width in (64, 16, 15):
        np.testing.assert_allclose(
            Scaler().fit(picture, Caps(VIDEO, "RGB", width, 16)).to_ndarray()[8, 8], colours[0, 0], atol=3
        )


def test_pictures_are_turned_upright():
    from PIL import ImageOps

    pixels, exif = np.zeros((32, 64, 3), np.uint8), Image.Exif()
    pixels[:16, :16], exif[0x0112] = 255, 6
    Image.fromarray(pixels).save("a 100%d.jpg", exif=exif, quality=95)
    out = play('filesrc location="a 100%d.jpg" ! decodebin ! videoconvert ! video/x-raw,format=RGB ! appsink name=out')
    np.testing.assert_allclose(out["out"][0][0], ImageOps.exif_transpose(Image.open("a 100%d.jpg")), atol=4)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "webm"])
def test_writing_video(suffix):
    play(f"""videotestsrc pattern=blue num-buffers=5 ! video/x-raw,width=33,height=32 ! videoconvert ! x264enc
        ! filesink location=a.{suffix}""")
    np.testing.assert_allclose(np.mean(read_video(f"a.{suffix}"), (1, 2)), [[0, 0, 255]] * 5, atol=6)


def test_numbered_pictures():
    play("""videotestsrc pattern=ball num-buffers=3 ! tee name=t ! multifilesink location=a%02d.png
        t. ! filesink location=raw""")
    out = play("""multifilesrc location=a%02d.png ! pngdec ! tensor_converter ! tensor_decoder mode=direct_video
        ! appsink name=out""")
    assert b"".join(frame[0].tobytes() for frame in out["out"]) == Path("raw").read_bytes() != b""


def test_writing_sound():
    sound = "audiotestsrc num-buffers=3 ! audio/x-raw,rate=8000,channels=2"
    out = play(f"{sound} ! tee name=t ! wavenc ! filesink location=a.wav  t. ! appsink name=out")["out"]
    with wave.open("a.wav") as file:
        assert file.getframerate() == 8000 and file.readframes(9999) == b"".join(x[0].tobytes() for x in out)
