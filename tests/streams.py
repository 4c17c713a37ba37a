"""Running pipelines in tests, and making what they read."""

import itertools
import re
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from fractions import Fraction

import numpy as np
from onnx_models import make_model, node, write

from strop.pipeline import Pipeline

PATIENCE = 120  # seconds; only a test that has failed waits so long


def tensors(dimensions, types="float32", rate="0/1"):
    return f"other/tensors,dimensions={dimensions},types={types},framerate={rate}"


def play(description, **feeds):
    """The frames at each sink, after each appsrc has been fed its list."""
    with Pipeline(description) as pipeline:
        frames = {each.name: [] for each in pipeline.nodes if each.kind in ("tensor_sink", "appsink")}
        for name, received in frames.items():
            pipeline.sink(name).listen(received.append)
        for name, items in feeds.items():
            for item in items:
                pipeline.source(name).push(item)
            pipeline.source(name).end()
        pipeline.start()
        assert pipeline.wait(PATIENCE)
    return frames


def through(elements, *arrays, rate="0/1"):
    """The frames that come out of `elements` when these go in."""
    caps = tensors(":".join(map(str, arrays[0].shape[::-1])), arrays[0].dtype.name, rate)
    return play(f"appsrc name=a ! {caps} ! {elements} ! tensor_sink name=out", a=arrays)["out"]


def firsts(frames):
    return [frame[0].ravel().tolist() for frame in frames]


def mean_model(folder, example, axes, name="mean.onnx", scale=1.0):
    """Gives `scale` times the mean over `axes`."""
    nodes = [
        node("Cast", "x", "real", to=1),
        node("ReduceMean", "real", "mean", axes=axes, keepdims=0),
        node("Mul", "mean scale", "y"),
    ]
    shape = [n for axis, n in enumerate(example.shape) if axis not in axes]
    return write(make_model(nodes, {"x": example}, {"y": shape}, {"scale": np.float32(scale)}), folder, name)


def encode(container, pictures, options=None, rotation=0):
    import av

    stream = container.add_stream("h264", 30, options or {"preset": "ultrafast", "crf": "12"})
    if rotation:
        stream.set_display_rotation(rotation)
    for index, pixels in enumerate(pictures):
        if not index:
            stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        frame.pts, frame.time_base = index, Fraction(1, 30)
        container.mux(stream.encode(frame))
        yield
    container.mux(stream.encode(None))


def write_video(path, pictures, **settings):
    import av

    with av.open(path, "w") as container:
        list(encode(container, pictures, **settings))
    return path


def read_video(path):
    import av

    with av.open(path) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


class _Interleaved:
    """FFmpeg's RTP packets, framed for an RTSP connection (RFC 2326, section 10.12)."""

    def __init__(self, connection):
        self.connection = connection

    def write(self, packet):
        is_report = 200 <= packet[1] <= 204
        self.connection.sendall(struct.pack(">cBH", b"$", is_report, len(packet)) + packet)


SDP = "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=test\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"
SDP += "a=fmtp:96 packetization-mode=1\r\na=control:track\r\n"


def _serve(connection, pixels, stopping, refusing, stalled):
    import av

    with connection, connection.makefile("rb") as requests, suppress(OSError, av.FFmpegError):
        method = ""
        while method != "PLAY":
            request = b"".join(iter(lambda: requests.readline().strip(b"\n").lstrip(b"\r"), b"")).decode()
            if not request or refusing:
                return
            method, number = request.split()[0], re.search(r"CSeq: *(\d+)", request)[1]
            body = SDP if method == "DESCRIBE" else ""
            headers = f"CSeq: {number}\r\nSession: 1\r\nContent-Length: {len(body)}\r\n"
            headers += "Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n" if method == "SETUP" else ""
            connection.sendall(f"RTSP/1.0 200 OK\r\n{headers}\r\n{body}".encode())
        settings = {"preset": "ultrafast", "tune": "zerolatency", "g": "5", "x264-params": "repeat-headers=1"}
        with av.open(_Interleaved(connection), "w", format="rtp", container_options={"packetsize": "1400"}) as rtp:
            for _ in encode(rtp, itertools.repeat(pixels), settings):
                while stalled and stalled.is_set() and not stopping.wait(0.01):
                    pass
                if stopping.wait(1 / 200):
                    return


@contextmanager
def rtsp_camera(pixels, refusing=False, stalled=None):
    """The address of a server on loopback that shows one picture to each client, except while `stalled` is set."""
    stopping, threads = threading.Event(), []

    def accept():
        with suppress(OSError):
            while True:
                connection, _ = listener.accept()
                threads.append(threading.Thread(target=_serve, args=[connection, pixels, stopping, refusing, stalled]))
                threads[-1].start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        door = threading.Thread(target=accept)
        door.start()
        try:
            yield f"rtsp://127.0.0.1:{listener.getsockname()[1]}/camera"
        finally:
            stopping.set()
            listener.shutdown(socket.SHUT_RDWR)
            for thread in [door, *threads]:
                thread.join()
