"""What a pipeline costs: for each frame, on a video, and in memory.

python -m benchmarks.pipelines overhead | video | sliced | memory
"""

import argparse
import gc
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import strop
from strop.pipeline import Pipeline

MODELS = Path(os.environ.get("STROP_CORPUS", "../shared/data")) / "models"
ROUNDS = 5
TRANSFORM = "tensor_transform mode=arithmetic option=typecast:float32,div:255"
SMALL = "other/tensors,dimensions=3:4:4:1,types=uint8,framerate=30/1"


def small_model(folder: Path) -> Path:
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 4, 4, 3]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "small", [x], [y])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "small.onnx")
    return folder / "small.onnx"


def seconds(work, *arguments) -> float:
    begin = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - begin


def play(pipeline: Pipeline, pushed=()) -> None:
    pipeline.start()
    if pushed:
        source = pipeline.source("in")
        for frame in pushed:
            source.push(frame)
        source.end()
    pipeline.wait()


def overhead(folder: Path, frames: int = 50_000) -> None:
    """The time of a whole run for each frame, less that of calling the model. The transform's work is counted."""
    path, x = small_model(folder), np.zeros((1, 4, 4, 3), np.uint8)
    model, real = strop.load(path), x.astype(np.float32)
    model(real)
    sources = {
        "videotestsrc": f"videotestsrc num-buffers={frames} ! video/x-raw,width=4,height=4 ! tensor_converter",
        "appsrc": f"appsrc name=in ! {SMALL}",
    }
    for name, source in sources.items():
        costs = []
        for _ in range(ROUNDS):
            alone = seconds(lambda: [model(real) is None for _ in range(frames)])
            with Pipeline(f"{source} ! {TRANSFORM} ! tensor_filter model={path} ! tensor_sink name=out") as pipeline:
                pipeline.sink("out").listen(lambda frame: None)
                whole = seconds(play, pipeline, [x] * frames if name == "appsrc" else ())
                assert pipeline.stats()["out"].frames == frames
            costs.append((whole - alone) / frames * 1e6)
        print(f"{name}: {statistics.median(costs):.1f} µs a frame beyond the model (target: under 25)")


def make_video(path: Path, frames: int, slices: int) -> None:
    """A photograph that pans, with a camera's noise, at a camera's bit rate."""
    import av
    from PIL import Image

    photograph = np.asarray(Image.open(MODELS / "cats_and_dogs.jpg").convert("RGB").resize((1280 + 2 * frames, 900)))
    noise = np.random.default_rng(0).integers(0, 6, (720 + frames, 1280, 3), np.uint8)
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", 30, {"preset": "veryfast", "slices": str(slices)})
        stream.codec_context.thread_type = "FRAME"
        stream.codec_context.width, stream.codec_context.height, stream.codec_context.bit_rate = 1280, 720, 4_000_000
        for at in range(frames):
            pixels = photograph[at // 2 :][:720, 2 * at :][:, :1280].clip(0, 250) + noise[at:][:720]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode(None))


def loop(video: Path, interpreter, tuned: bool) -> list:
    """What a user of PyAV and LiteRT writes. `tuned` adds decoding threads, and keeps the scaler's tables."""
    import av

    (given,), outputs, results = interpreter.get_input_details(), interpreter.get_output_details(), []
    _, height, width, _ = given["shape"].tolist()
    scaler = av.video.reformatter.VideoReformatter()
    with av.open(video) as container:
        if tuned:
            container.streams.video[0].codec_context.thread_type = "AUTO"
        for frame in container.decode(video=0):
            small = scaler.reformat(frame, width, height, "rgb24") if tuned else frame.reformat(width, height, "rgb24")
            x = small.to_ndarray()[None]
            interpreter.set_tensor(given["index"], x if given["dtype"] == np.uint8 else x.astype(np.float32) / 255)
            interpreter.invoke()
            results.append([interpreter.get_tensor(each["index"]) for each in outputs])
    return results


def video(folder: Path, frames: int = 120, slices: int = 1) -> None:
    """Rounds are interleaved, and every model is loaded and warm before its clock starts."""
    from ai_edge_litert.interpreter import Interpreter

    make_video(path := folder / "720p.mp4", frames, slices)
    for name, transform in (("mlperf_vww_float", f"{TRANSFORM} !"), ("ssd_mobilenet_v1_uint8", "")):
        model, threads = MODELS / f"{name}.tflite", len(os.sched_getaffinity(0))
        peers = {count: Interpreter(str(model), num_threads=count) for count in (1, threads)}
        for peer in peers.values():
            peer.allocate_tensors()
            peer.invoke()
        description = f"""filesrc location={path} ! decodebin ! videoconvert ! videoscale ! tensor_converter ! queue
            ! {transform} tensor_filter model={model} ! tensor_sink name=out"""
        times: dict[str, list[float]] = {}
        for _ in range(ROUNDS):
            for tuned in (False, True):
                for count, peer in peers.items():
                    key = f"{'tuned' if tuned else 'plain'} loop, LiteRT on {count} thread(s)"
                    times.setdefault(key, []).append(seconds(loop, path, peer, tuned))
            with Pipeline(description) as pipeline:
                pipeline.sink("out").listen((results := []).append)
                times.setdefault("Strop", []).append(seconds(play, pipeline))
            assert len(results) == frames
        ours = statistics.median(times["Strop"])
        print(f"{name} (target: 1.3 times the plain loop)")
        for key, each in times.items():
            median = statistics.median(each)
            print(f"  {key:<36}{frames / median:7.0f} frames/s   Strop is {median / ours:.2f} times as fast")
        print("  " + ", ".join(f"{key} {each.latency_us:.0f} µs" for key, each in pipeline.stats().items()))


def sliced(folder: Path) -> None:
    """x264 makes one slice a frame unless tuned for latency. With more, the plain loop decodes in parallel too."""
    video(folder, slices=len(os.sched_getaffinity(0)))


def resident() -> float:
    gc.collect()
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def memory(folder: Path) -> None:
    """The resident size after each tenth of the work."""
    chain = f"{TRANSFORM} ! queue ! tensor_filter model={small_model(folder)} ! tensor_sink name=out"
    x, sizes = np.zeros((1, 4, 4, 3), np.uint8), []

    def show(title: str) -> None:
        print(f"{title}: {' '.join(f'{each:.1f}' for each in sizes)} MiB, {sizes[-1] - sizes[0]:+.1f} after the first")
        sizes.clear()

    with Pipeline(f"appsrc name=in ! {SMALL} ! {chain}") as pipeline:
        sink = pipeline.sink("out")
        sink.listen(lambda frame: sink.frames % 100_000 or sizes.append(resident()))
        play(pipeline, [x] * 1_000_000)
    show("a million frames")
    with Pipeline(f"videotestsrc pattern=ball ! video/x-raw,width=4,height=4 ! tensor_converter ! {chain}") as pipeline:
        pipeline.sink("out").listen(lambda frame: None)
        for at in range(1000):
            pipeline.start()
            pipeline.wait(0.001)
            pipeline.stop()
            sizes += [resident()] if at % 100 == 99 else []
    show("1,000 starts and stops")
    for at in range(1000):
        with Pipeline(f"appsrc name=in ! {SMALL} ! {chain}") as pipeline:
            play(pipeline, [x])
        sizes += [resident()] if at % 100 == 99 else []
    show("1,000 pipelines, each with its model")


if __name__ == "__main__":
    checks = {each.__name__: each for each in (overhead, video, sliced, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    with tempfile.TemporaryDirectory() as scratch:
        checks[parser.parse_args().check](Path(scratch))
