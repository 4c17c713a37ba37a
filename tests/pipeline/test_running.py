"""States, threads, errors and memory."""

import gc
import json
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from onnx_models import normal
from streams import PATIENCE, firsts, mean_model, play, read_video, rtsp_camera, tensors, through

import strop
from strop.cli import main
from strop.pipeline import ElementError, Pipeline, State, register_custom_filter
from strop.pipeline.elements import app, streams

TINY = "videotestsrc {} ! video/x-raw,width=4,height=4 ! tensor_converter"


def test_states_and_listeners():
    events = []
    with Pipeline("appsrc name=a ! appsink") as pipeline:
        pipeline.on_state(events.append)
        pipeline.on_end(lambda: events.append("end"))
        assert pipeline.state == State.PAUSED
        with pytest.raises(strop.StropError, match="not been started"):
            list(pipeline.sink("appsink0"))
        pipeline.start()
        assert pipeline.state == State.PLAYING and not pipeline.wait(0.01)
        pipeline.stop()
        pipeline.start()
        pipeline.source("a").end()
        assert pipeline.wait(PATIENCE)
        with pytest.raises(strop.StropError, match="after the end"):
            pipeline.source("a").push(1)
    assert events == [State.PLAYING, State.PAUSED, State.PLAYING, "end", State.PAUSED, State.NULL]
    with pytest.raises(strop.StropError, match="closed"):
        pipeline.start()


def test_stopping_loses_no_frame():
    times = []
    with Pipeline(f"""{TINY.format("num-buffers=3000")} ! tee name=t ! queue max-size-buffers=3 ! tensor_mux name=m
        ! queue max-size-buffers=1 ! appsink name=out  t. ! queue ! m.""") as pipeline:
        pipeline.sink("out").listen(lambda frame: times.append(frame.time) or len(times) % 50 or pipeline.stop())
        while len(times) < 3000:
            pipeline.start()
            assert pipeline.wait(PATIENCE)
    assert times == [n * 10**9 // 30 for n in range(3000)]


def test_a_stop_in_a_burst_loses_nothing_and_does_not_pile_up():
    Path("raw").write_bytes(bytes(range(200)))
    with Pipeline("""filesrc location=raw blocksize=100 ! tensor_converter input-dim=1 input-type=uint8
        ! queue name=q max-size-buffers=2 ! appsink name=out max-buffers=2""") as pipeline:
        pipeline.start()
        frames = iter(pipeline.sink("out"))
        first = next(frames)
        for _ in range(20):
            pipeline.stop()
            pipeline.start()
        assert pipeline.stats()["q"].frames == 100 and pipeline.stats()["out"].frames < 6
        assert firsts([first, *frames]) == [[n] for n in range(200)]


def test_stopping_returns_when_everything_is_blocked(tidy):
    with Pipeline(f"""{TINY.format("")} ! queue max-size-buffers=1 ! tensor_mux name=m ! fakesink  appsrc ! m.
        {TINY.format("")} ! queue ! appsink name=out max-buffers=1""") as pipeline:
        pipeline.start()
        frames = iter(pipeline.sink("out"))
        next(frames)
        assert not pipeline.wait(0.1)
        pipeline.stop()
        assert not tidy()


def test_an_exception_reaches_every_way_of_waiting():
    register_custom_filter("f", lambda data: 1 / (2 - int(data[0][0])))
    description = "appsrc name=a ! queue ! tensor_filter name=bad framework=custom-easy model=f ! appsink name=out"
    errors, frames = [], []
    with Pipeline(description) as pipeline:
        pipeline.on_error(errors.append)
        for value in range(4):
            pipeline.source("a").push([value])
        pipeline.start()
        with pytest.raises(ElementError, match=r"bad \(tensor_filter\): ZeroDivisionError") as caught:
            frames.extend(pipeline.sink("out"))
        for call in (pipeline.wait, pipeline.start, lambda: pipeline.source("a").push([0])):
            with pytest.raises(ElementError):
                call()
    assert errors == [caught.value] and isinstance(caught.value.__cause__, ZeroDivisionError)
    assert firsts(frames) == [[0.5], [1]]
    stopped = threading.Event()
    with pytest.raises(ElementError), Pipeline(description) as pipeline:
        pipeline.on_state(lambda state: state == State.PAUSED and stopped.set())
        pipeline.source("a").push([2])
        pipeline.start()
        stopped.wait(PATIENCE)


def test_what_users_receive_never_changes():
    buffer, seen = np.zeros(1, np.float32), []

    def reusing(data):
        seen.append(data)
        buffer[:] = data[0]
        return buffer

    def pushed(x):
        for x[0] in range(3):
            yield x

    register_custom_filter("f", reusing)
    out = play(
        f"""appsrc name=a ! {tensors(1)} ! tensor_filter framework=custom-easy model=f ! tee name=t ! appsink name=out
        t. ! tensor_transform mode=arithmetic option=add:5 ! fakesink""",
        a=pushed(buffer.copy()),
    )["out"]
    assert firsts(seen) == firsts(out) == [[0], [1], [2]]
    assert not any(each[0].flags.writeable for each in seen + out) and out[0].clone()[0].flags.writeable


def test_a_filter_may_drop_frames_and_must_keep_to_its_outputs():
    register_custom_filter("f", lambda data: [1] * int(data[0][0]) or None, outputs=[("y", "int8", [1, 1])])
    element = "tensor_filter framework=custom-easy model=f"
    assert [frame.info for frame in through(element, np.ones(1), np.zeros(1))] == [(("y", np.int8, (1, 1)),)]
    with pytest.raises(ElementError, match=r"'y' has the shape \[2\]"):
        through(element, np.full(1, 2))


def test_a_live_source_drops_its_oldest_frames():
    times, made = [], threading.Event()
    with Pipeline("""videotestsrc name=v is-live=true num-buffers=20 ! video/x-raw,width=4,height=4,framerate=1000/1
        ! appsink name=out""") as pipeline:
        pipeline.sink("out").listen(lambda frame: made.wait() and times.append(frame.time // 10**6))
        pipeline.start()
        while pipeline.stats()["v"].drops < 17:
            pipeline.wait(0.01)
        made.set()
        assert pipeline.wait(PATIENCE)
    assert times[-2:] == [18, 19] and len(times) + pipeline.stats()["v"].drops == 20


@pytest.mark.parametrize(("leaky", "kept"), [("upstream", [0, 1, 2]), ("downstream", [0, 4, 5])])
def test_leaky_queues(leaky, kept):
    seen, taken, sent = [], threading.Event(), threading.Event()
    with Pipeline(f"""appsrc name=a ! tee name=t ! queue leaky={leaky} max-size-buffers=2 ! appsink name=out
        t. ! appsink name=pace""") as pipeline:
        pipeline.sink("out").listen(lambda frame: (seen.append(frame[0]), taken.set(), sent.wait()))
        pipeline.sink("pace").listen(lambda frame: taken.wait() and frame[0] == 5 and sent.set())
        for value in range(6):
            pipeline.source("a").push(value)
        pipeline.source("a").end()
        pipeline.start()
        assert pipeline.wait(PATIENCE) and seen == kept and pipeline.stats()["queue0"].drops == 3


def test_a_reader_gets_every_frame_and_an_unread_sink_says_what_it_lost(monkeypatch):
    monkeypatch.setattr(app, "READER_DUE", 0.2)
    with Pipeline(f"""{TINY.format("num-buffers=200")} ! tee name=t ! appsink name=read max-buffers=4
        t. ! appsink name=unread max-buffers=4""") as pipeline:
        pipeline.start()
        assert len(list(pipeline.sink("read"))) == 200
        with pytest.raises(strop.StropError, match="dropped 196 frames"):
            list(pipeline.sink("unread"))


def test_a_full_source_that_is_not_playing_refuses():
    with Pipeline(f"appsrc name=a max-buffers=1 ! {tensors('2:1')} ! fakesink") as pipeline:
        with pytest.raises(strop.StropError, match=r"appsrc.*\[3\].*\[1, 2\]"):
            pipeline.source("a").push([1, 2, 3])
        pipeline.source("a").push(bytes(8))
        with pytest.raises(strop.StropError, match="Start the pipeline"):
            pipeline.source("a").push([1, 2])


def test_a_trainer_that_could_not_save_is_refused_at_once(tmp_path):
    mean_model(tmp_path, normal(1, 2), [1])
    with pytest.raises(strop.StropError, match="model-save-path"):
        Pipeline(f"""appsrc ! {tensors("2.1", "float32.float32")}
            ! tensor_trainer model-config=mean.onnx model-save-path=a.bin""")


def test_a_new_model_drops_no_frame(tmp_path):
    for scale in (1, 2):
        mean_model(tmp_path, normal(1, 2), [1], f"{scale}.onnx", scale)
    mean_model(tmp_path, normal(1, 2), [0], "other.onnx")
    out, swapped = [], threading.Event()
    with Pipeline("appsrc name=a ! tensor_filter name=f model=1.onnx ! appsink name=out") as pipeline:
        source, net = pipeline.source("a"), pipeline.node("f")
        pipeline.sink("out").listen(out.append)

        def feed():
            while not swapped.is_set():
                source.push([source.frames + 1] * 2)
            source.push([source.frames + 1] * 2)
            source.end()

        source.push([1, 1])
        pipeline.start()
        (feeder := threading.Thread(target=feed)).start()
        try:
            for bad, message in (("other.onnx", "The new model gives"), ("absent.onnx", "no file")):
                with pytest.raises(strop.StropError, match=message):
                    net["model"] = bad
            net["model"] = "2.onnx"
        finally:
            swapped.set()
            feeder.join()
        assert pipeline.wait(PATIENCE) and net["model"] == "2.onnx" and net["latency"] >= 0
    scales = np.ravel(firsts(out)) / np.arange(1, source.frames + 1)
    assert set(scales) == {1, 2} and (np.diff(scales) >= 0).all()


def test_a_camera_is_opened_again_at_each_start():
    pixels = np.full((32, 32, 3), 99, np.uint8)
    with rtsp_camera(pixels) as address, Pipeline(f"rtspsrc location={address} ! decodebin ! appsink name=out") as p:
        times = []
        for _ in range(2):
            p.start()
            times.append(next(iter(p.sink("out"))).time)
            p.stop()
            times += [frame.time for frame in p.sink("out")]
    assert times == sorted(times)
    with rtsp_camera(pixels, refusing=True) as address, pytest.raises(strop.StropError, match="rtsp://127") as caught:
        Pipeline(f"rtspsrc location={address.replace('//', '//me:secret@')} ! fakesink")
    assert "secret" not in str(caught.value)


def stall(pipeline, stalled):
    """Start, see a frame, and return once the source has read all that was sent."""
    stalled.clear()
    pipeline.start()
    next(iter(pipeline.sink("out")))
    stalled.set()
    source, count = pipeline.node("camera"), None
    while count != source.frames:
        count = source.frames
        time.sleep(0.3)


def test_a_stop_does_not_wait_for_a_stalled_camera(monkeypatch, tidy):
    monkeypatch.setattr(streams, "STALL", 1e6)
    stalled = threading.Event()
    with (
        rtsp_camera(np.zeros((32, 32, 3), np.uint8), stalled=stalled) as address,
        Pipeline(f"rtspsrc name=camera location={address} ! decodebin ! appsink name=out") as pipeline,
    ):
        for _ in range(2):  # the second start takes up the read that was left
            stall(pipeline, stalled)
            pipeline.stop()
            assert pipeline.state == State.PAUSED
            list(pipeline.sink("out"))
        (reader,) = tidy()
    reader.join(PATIENCE)


def test_a_camera_that_stays_silent_fails_the_pipeline(monkeypatch):
    stalled = threading.Event()
    with (
        rtsp_camera(np.zeros((32, 32, 3), np.uint8), stalled=stalled) as address,
        Pipeline(f"rtspsrc name=camera location={address} ! decodebin ! appsink name=out") as pipeline,
    ):
        monkeypatch.setattr(streams, "STALL", 1.5)
        stall(pipeline, stalled)
        with pytest.raises(ElementError, match="stopped sending"):
            pipeline.wait(PATIENCE)


def growth(work):
    """The bytes that Python holds on to after a second round of `work`."""
    tracemalloc.start()
    try:
        sizes = []
        for _ in range(2):
            work()
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        return sizes[1] - sizes[0]
    finally:
        tracemalloc.stop()


def test_memory_stays_flat(tmp_path):
    mean_model(tmp_path, normal(1, 4, 4, 3), [1, 2])
    description = f"""{TINY.format("")} ! queue max-size-buffers=4 ! tensor_transform mode=typecast option=float32
        ! tensor_filter model=mean.onnx ! appsink name=out max-buffers=4 drop=true"""

    def frames():
        pipeline.start()
        for _ in zip(range(100), pipeline.sink("out"), strict=False):
            pass
        wanted = pipeline.stats()["out"].frames + 3000
        while pipeline.stats()["out"].frames < wanted:
            pipeline.wait(0.01)
        pipeline.stop()

    def restarts():
        for _ in range(30):
            pipeline.start()
            pipeline.stop()

    with Pipeline(description) as pipeline:
        assert growth(frames) < 16_000 and growth(restarts) < 16_000
    assert growth(lambda: [play(f"{TINY.format('num-buffers=1')} ! queue ! appsink") for _ in range(30)]) < 16_000


def test_the_command():
    Path("labels.txt").write_text("red\ngreen\nblue\n")
    description = """videotestsrc pattern=green num-buffers=2 ! video/x-raw,width=1,height=1 ! tensor_converter
        ! tee name=t ! appsink name=raw
        t. ! tensor_decoder mode=image_labeling option1=labels.txt ! appsink name=out"""
    result = CliRunner().invoke(main, ["pipeline", description, "--json"], catch_exceptions=False)
    raw, label, _, _, last = map(json.loads, result.output.splitlines())
    assert raw["tensors"] == [{"dtype": "uint8", "shape": [1, 1, 1, 3], "values": [[[[0, 255, 0]]]]}]
    assert label == {"sink": "out", "time": 0, "result": {"label": "green", "class_index": 1, "score": 255}}
    assert last["elements"]["t"].keys() == {"frames", "drops", "latency_us"} and last["elements"]["t"]["frames"] == 2
    result = CliRunner().invoke(main, ["pipeline", "appsrc", "!", "fakesink"])
    assert result.exit_code == 1 and "Only Python" in result.output


def test_a_signal_completes_the_recording():
    description = "videotestsrc is-live=true ! tee name=t ! filesink location=a.mp4  t. ! appsink"
    with subprocess.Popen([sys.executable, "-m", "strop", "pipeline", description], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        last = json.loads(process.stdout.readlines()[-1])
    assert process.returncode == 0 and len(read_video("a.mp4")) == last["elements"]["filesink0"]["frames"]
