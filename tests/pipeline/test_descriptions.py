"""NNStreamer's typical descriptions, with files and test sources in place of devices and displays."""

import json
import wave
from pathlib import Path

import numpy as np
import pytest
from onnx_models import corpus_model, make_model, node, normal, write
from PIL import Image
from streams import PATIENCE, firsts, mean_model, play, read_video, rtsp_camera, write_video

import strop
from strop.pipeline import Pipeline, register_custom_filter
from strop.pipeline.decoders.base import colour

COLOURS = [(200, 30, 30), (30, 200, 30), (30, 30, 200)]


def plain(rgb, height=48, width=64):
    return np.full((height, width, 3), rgb, np.uint8)


def test_1_classify(tmp_path):
    write_video("a.mp4", [plain(each) for each in COLOURS])
    mean_model(tmp_path, np.zeros((1, 224, 224, 3), np.uint8), [1, 2], "net.onnx")
    Path("labels.txt").write_text("red\ngreen\nblue\n")
    out = play("""filesrc location=a.mp4 ! decodebin ! videoconvert ! videoscale
        ! video/x-raw,format=RGB,width=224,height=224 ! tensor_converter ! queue leaky=2 max-size-buffers=3
        ! tensor_filter model=net.onnx ! tensor_decoder mode=image_labeling option1=labels.txt ! appsink name=out""")
    assert [frame.result.label for frame in out["out"]] == ["red", "green", "blue"]
    assert out["out"][1][0].tobytes() == b"green"


def test_2_app_data():
    info = strop.TensorsInfo([("x", "float32", (1, 4))])
    register_custom_filter("f", lambda data: data["x"] * 2, info, info)
    with Pipeline("""appsrc name=in ! other/tensor,dimension=4:1,type=float32,framerate=0/1 ! valve name=v
        ! tensor_filter framework=custom-easy model=f ! tensor_sink name=out""") as pipeline:
        pipeline.start()
        pipeline.source("in").push([1, 2, 3, 4])
        first = next(iter(pipeline.sink("out")))
        pipeline.valve("v").is_open = False
        pipeline.source("in").push(info.zeros())
        pipeline.source("in").end()
        assert list(pipeline.sink("out")) == [] and pipeline.stats()["v"][:2] == (2, 1)
    assert isinstance(first, strop.TensorsData) and first.info == info and first[0].tolist() == [[2, 4, 6, 8]]


@pytest.mark.parametrize("caps", ["video/x-raw,format=RGB,width=224,height=224 !", ""])
def test_3_channels_first(tmp_path, caps):
    write_video("a.mp4", [plain(each) for each in COLOURS])
    mean_model(tmp_path, normal(1, 3, 224, 224), [2, 3], "net.onnx")
    out = play(f"""filesrc location=a.mp4 ! decodebin ! videoconvert ! videoscale ! {caps} tensor_converter
        ! tensor_transform mode=transpose option=1:2:0:3
        ! tensor_transform mode=arithmetic option=typecast:float32,div:255
        ! tensor_filter framework=onnxruntime model=net.onnx ! tensor_sink name=out""")["out"]
    np.testing.assert_allclose(firsts(out), np.divide(COLOURS, 255), atol=0.02)
    assert [frame.time for frame in out] == [0, 33_333_333, 66_666_666]


def test_4_detect_from_rtsp(tmp_path):
    """The model finds one box, with the scores of its classes taken from the picture's colour."""
    rows = np.zeros((1, 7, 20), np.float32)
    rows[0, :4, 0], where = (0.5, 0.5, 0.5, 0.25), np.zeros((3, 7, 20), np.float32)
    where[[0, 1, 2], [4, 5, 6], 0] = 1
    nodes = [
        node("ReduceMean", "x", "colour", axes=[1, 2], keepdims=0),
        node("MatMul", "colour where", "flat"),
        node("Reshape", "flat shape", "scores"),
        node("Add", "scores rows", "y"),
    ]
    stored = {"where": where.reshape(3, -1), "shape": np.int64([1, 7, 20]), "rows": rows}
    write(make_model(nodes, {"x": [1, 320, 320, 3]}, {"y": [1, 7, 20]}, stored), tmp_path, "yolo.onnx")
    Path("names.txt").write_text("red\ngreen\nblue")
    with rtsp_camera(plain(COLOURS[2])) as address:
        out = play(f"""rtspsrc location={address} num-buffers=12 ! decodebin ! videoconvert ! videoscale
            ! video/x-raw,format=RGB,width=320,height=320 ! tee name=t
            t. ! queue leaky=2 max-size-buffers=2 ! tensor_converter
            ! tensor_transform mode=arithmetic option=typecast:float32,div:255
            ! tensor_filter model=yolo.onnx ! tensor_transform mode=transpose option=1:0:2:3
            ! tensor_decoder mode=bounding_boxes option1=yolov8 option2=names.txt option4=320:320 option5=320:320
            ! mix.sink_0
            t. ! queue ! mix.sink_1   compositor name=mix sink_0::zorder=2 sink_1::zorder=1 ! videoconvert
            ! tee name=u ! filesink location=out.mp4  u. ! appsink name=out""")["out"]
    ((label, _, score, box),) = out[-1].result
    assert (label, box) == ("blue", (0.25, 0.375, 0.75, 0.625)) and score == pytest.approx(200 / 255, abs=0.02)
    written = read_video("out.mp4")
    assert len(written) == len(out) >= 8
    for pixels in (out[-1][0].astype(int), written[-1].astype(int)):
        assert abs(pixels[160, 160] - COLOURS[2]).max() < 10 < 60 < abs(pixels[160, 80] - COLOURS[2]).max()


def test_5_keyword(tmp_path):
    with wave.open("a.wav", "wb") as file:
        file.setparams((2, 2, 48000, 0, "NONE", ""))
        file.writeframes(np.linspace(0, 16384, 96000).astype("<i2").repeat(2).tobytes())
    mean_model(tmp_path, normal(1, 16000), [1], "kws.onnx")
    out = play("""filesrc location=a.wav ! wavparse ! audioconvert ! audioresample
        ! audio/x-raw,format=S16LE,rate=16000,channels=1 ! tensor_converter frames-per-tensor=1600
        ! tensor_aggregator frames-in=1600 frames-out=16000 frames-flush=3200 frames-dim=1
        ! tensor_transform mode=arithmetic option=typecast:float32,div:32768 ! tensor_filter model=kws.onnx
        ! tensor_sink name=out""")["out"]
    assert [frame.time for frame in out] == [n * 200_000_000 for n in range(6)]
    np.testing.assert_allclose(np.ravel(firsts(out)), (0.5 + 0.2 * np.arange(6)) / 4, atol=1e-3)


def test_6_fuse(tmp_path):
    nodes = [node("Neg", "a", "x"), node("Relu", "b", "y")]
    write(make_model(nodes, {"a": [1, 3], "b": [1, 8]}, {"x": [1, 3], "y": [1, 8]}), tmp_path, "two.onnx")
    out = play(
        """tensor_mux name=m sync-mode=slowest ! tensor_filter model=two.onnx ! tensor_demux name=d
        appsrc name=a ! other/tensor,dimension=3:1,type=float32,framerate=50/1 ! m.sink_0
        d.src_0 ! queue ! tensor_sink name=x
        appsrc name=b ! other/tensor,dimension=8:1,type=float32,framerate=10/1 ! m.sink_1
        d.src_1 ! queue ! tensor_sink name=y""",
        a=[[n] * 3 for n in range(1000)],
        b=[[n] * 8 for n in range(200)],
    )
    assert firsts(out["x"]) == [[-5 * n] * 3 for n in range(200)] and firsts(out["y"]) == [[n] * 8 for n in range(200)]


def test_7_cascade(tmp_path):
    write_video("a.mp4", [plain(250 if 12 <= n < 24 else 50) for n in range(30)])
    picture = np.zeros((1, 96, 96, 3), np.uint8)
    mean_model(tmp_path, picture, [1, 2, 3], "gate.onnx", 1 / 255)
    mean_model(tmp_path, picture, [1, 2], "big.onnx")
    out = play("""filesrc location=a.mp4 ! decodebin ! videoconvert ! videoscale
        ! video/x-raw,format=RGB,width=96,height=96 ! tensor_converter ! tensor_rate framerate=5/1
        ! tensor_filter model=gate.onnx output-combination=i0,o0
        ! tensor_if name=c compared-value-option=0:0:0:0,1 operator=GT supplied-value=0.8
        then=TENSORPICK then-option=0 else=SKIP   c.src_0 ! tensor_filter model=big.onnx ! tensor_sink name=out""")
    assert [frame.time for frame in out["out"]] == [400_000_000, 600_000_000]
    np.testing.assert_allclose(firsts(out["out"]), 250, atol=4)


def test_8_switch():
    with Pipeline("""input-selector name=s ! tensor_converter ! tensor_sink name=out
        videotestsrc is-live=true ! video/x-raw,format=RGB ! s.sink_0
        videotestsrc is-live=true pattern=ball ! video/x-raw,format=RGB ! s.sink_1""") as pipeline:
        pipeline.start()
        frames = iter(pipeline.sink("out"))
        assert next(frames)[0].mean() > 100 and pipeline.switch("s").pads == ["sink_0", "sink_1"]
        pipeline.switch("s").select("sink_1")
        assert next(frame for frame in frames if frame[0].mean() < 10)[0].shape == (1, 240, 320, 3)


def test_9_train(tmp_path):
    x = normal(1000, 4)
    y = np.eye(2, dtype=np.float32)[(x[:, 0] > x[:, 1]).astype(int)]
    np.concatenate([x, y], 1).tofile("set.dat")
    caps = "other/tensors, format=(string)static, num_tensors=(int)2, dimensions=(string)4:1:1:1.2:1:1:1, "
    caps += "types=(string)float32.float32, framerate=(fraction)0/1"
    Path("set.json").write_text(json.dumps({"gst_caps": caps, "total_samples": 1000, "sample_size": 24}))
    nodes = [node("MatMul", "x w", "h"), node("Softmax", "h", "y")]
    write(make_model(nodes, {"x": [1, 4]}, {"y": [1, 2]}, {"w": 0.01 * normal(4, 2)}), tmp_path, "net.onnx")
    with Pipeline("""datareposrc location=set.dat json=set.json epochs=3 ! tensor_trainer framework=nntrainer
        model-config=net.onnx model-save-path=tuned.onnx num-training-samples=900 num-validation-samples=100 epochs=3
        optimizer=adam learning-rate=0.05 ! tensor_sink name=stats""") as pipeline:
        pipeline.start()
        assert pipeline.wait(PATIENCE)
        stats = list(pipeline.sink("stats"))
    assert [(each[0].dtype, each[0].shape) for each in stats] == [(np.float64, (1, 4, 1, 1))] * 3
    (first, *_), _, (loss, accuracy, val_loss, val_accuracy) = firsts(stats)
    assert loss < first and 0.9 < accuracy <= 1
    held_back = strop.Trainer(strop.load("tuned.onnx")).evaluate((x[900:], y[900:]))
    assert (val_loss, val_accuracy) == pytest.approx((held_back["loss"], held_back["accuracy"]), rel=1e-4)


INI = """[Model]\nType = NeuralNetwork\nLoss = mse\nbatch_size = 4\n[Optimizer]\nType = sgd\nLearning_rate = 0.1
[in]\nType = input\nInput_Shape = 1:1:3\n[out]\nType = fully_connected\nUnit = 1\n"""


def test_9_train_an_nntrainer_model_and_go_on_from_its_weights():
    Path("net.ini").write_text(INI)
    samples, losses = [(x, x.sum(keepdims=True)) for x in normal(32, 3)], []
    for start in ("", "model-load-path=net.bin"):
        out = play(
            f"""appsrc name=a ! other/tensors,dimensions=3:1:1:1.1:1:1:1,types=float32.float32
            ! tensor_trainer framework=nntrainer model-config=net.ini model-save-path=net.bin {start}
            ! tensor_sink name=out""",
            a=samples,
        )
        losses += [frame.result["loss"] for frame in out["out"]]
    assert len(losses) == 2 and losses[1] < losses[0] / 4


def test_ssd_finds_three_cats_and_two_dogs():
    picture, model = corpus_model("cats_and_dogs.jpg"), corpus_model("ssd_mobilenet_v1_uint8.tflite")
    (frame,) = play(f"""filesrc location={picture} ! decodebin ! videoconvert ! tee name=t
        t. ! queue ! mix.  t. ! queue ! videoscale ! tensor_converter ! tensor_filter model={model}
        ! tensor_decoder mode=bounding_boxes option1=mobilenet-ssd-postprocess ! mix.
        compositor name=mix ! tee name=u ! filesink location=boxes.png  u. ! appsink name=out""")["out"]
    assert sorted(each.label for each in frame.result[:5]) == ["cat"] * 3 + ["dog"] * 2
    drawn = np.asarray(Image.open("boxes.png"))
    for each in frame.result[:3]:  # the left side of each box is drawn where the data puts it
        row, column = round(np.mean(each.box[1::2]) * 599), round(each.box[0] * 1199) + 1
        assert drawn.shape == (600, 1200, 3) and tuple(drawn[row, column]) == colour(each.class_index)


def test_a_quantised_classifier_gives_real_scores():
    picture, model = corpus_model("burger.jpg"), corpus_model("mobilenet_v1_025_uint8.tflite")
    (frame,) = play(f"""filesrc location={picture} ! jpegdec ! videoconvert ! tensor_converter
        ! tensor_filter model={model} ! tensor_decoder mode=image_labeling ! appsink name=out""")["out"]
    assert frame.result[:2] == ("cheeseburger", 934) and 0.5 < frame.result.score <= 1


def test_keyword_features():
    sound, model = corpus_model("yes.wav"), corpus_model("mlperf_kws_int8.tflite")
    (frame,) = play(f"""filesrc location={sound} ! wavparse ! tensor_converter frames-per-tensor=16000
        ! tensor_features preprocessing=mlperf_kws ! tensor_filter model={model} ! tensor_sink name=out""")["out"]
    assert frame[0].argmax() == 9


@pytest.mark.parametrize(("freeze", "rate", "times"), [("", 0, [0]), ("num-buffers=3", 10, [0, 10**8, 2 * 10**8])])
def test_a_still_picture_becomes_a_stream(freeze, rate, times):
    Image.new("RGB", (8, 6), (10, 20, 30)).save("a.png")
    out = play(f"""filesrc location=a.png ! pngdec ! videoscale ! imagefreeze {freeze} ! videoconvert
        ! video/x-raw,format=RGB,framerate={rate}/1 ! tensor_converter ! tensor_sink name=out""")["out"]
    assert [frame.time for frame in out] == times
    assert all(frame[0].shape == (1, 6, 8, 3) and (frame[0] == (10, 20, 30)).all() for frame in out)


def test_a_demuxers_video_pad_has_its_usual_name():
    write_video("a.mp4", [plain(COLOURS[0])] * 3)
    out = play("""filesrc location=a.mp4 ! qtdemux name=d  d.video_0 ! queue ! h264parse config-interval=-1
        ! avdec_h264 ! videoconvert ! tensor_converter ! tensor_sink name=out""")["out"]
    assert len(out) == 3


@pytest.mark.parametrize(
    "route", ["tee name=u ! filesink location=u.png  u. ! queue", "video/x-raw,format=RGBA", "videorate"]
)
def test_an_overlay_has_the_videos_size_by_any_route(route):
    (frame,) = play(
        f"""appsrc name=a ! other/tensors,dimensions=2:2:2:1,types=float32 ! tensor_decoder mode=image_segment
            option1=tflite-deeplab ! {route} ! mix.sink_1
        videotestsrc num-buffers=1 pattern=black ! video/x-raw,width=900,height=600 ! mix.sink_0
        compositor name=mix ! appsink name=out""",
        a=[np.tile(np.float32([0, 1]), (1, 2, 2, 1))],
    )["out"]
    assert frame[0][0, 0].any() and (frame[0] == frame[0][0, 0]).all()
    assert {each.name for each in Path().iterdir()} == ({"u.png"} if "tee" in route else set())
    assert "tee" not in route or Image.open("u.png").size == (900, 600)
