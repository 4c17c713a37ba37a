from pathlib import Path

import numpy as np
import pytest
from streams import play, tensors, through

from strop import StropError


def decoded(options, *arrays, after=""):
    caps = tensors(".".join(":".join(map(str, x.shape[::-1])) for x in arrays), ".".join(x.dtype.name for x in arrays))
    return play(f"appsrc name=a ! {caps} ! tensor_decoder {options} ! {after} appsink name=out", a=[arrays])["out"][0]


@pytest.mark.parametrize("text", ["a\nb é\nc", "\ufeffa\r\nb é \r\nc\r\n\r\n", "a\rb é\rc\r", "\nb é\nc"])
def test_label_files_as_people_save_them(text):
    Path("labels.txt").write_bytes(text.encode())
    assert decoded("mode=image_labeling option1=labels.txt", np.float32([0, 2, 1])).result == ("b é", 1, 2)


@pytest.mark.parametrize(("data", "message"), [(b"title\na\nb\nc", "4 scores"), ("a\nb\nc".encode("utf-16"), "UTF-8")])
def test_label_files_that_would_mislead(data, message):
    Path("labels.txt").write_bytes(data)
    with pytest.raises(StropError, match=message):
        decoded("mode=image_labeling option1=labels.txt", np.float32([0, 2, 1]))


def test_yolov5_suppresses_within_a_class():
    rows = np.zeros((1, 9, 7), np.float32)
    rows[0, :4] = [
        [50, 20, 20, 10, 1, 0.9, 0],
        [51, 20, 20, 10, 1, 0.8, 0],
        [50, 20, 20, 10, 0.5, 0, 1],
        [9] * 4 + [0.2] * 3,
    ]
    frame = decoded("mode=bounding_boxes option1=yolov5 option3=1 option5=100:50", rows)
    assert (frame[1].tolist(), frame[2].tolist()) == ([0, 1], pytest.approx([0.9, 0.5]))
    assert frame.result[0].box == pytest.approx((0.4, 0.3, 0.6, 0.5))
    with pytest.raises(StropError, match="transpose option=1:0:2:3"):
        decoded("mode=bounding_boxes option1=yolov8", rows.transpose(0, 2, 1))


def test_ssd_with_priors():
    Path("priors.txt").write_text("0.5 0.1\n0.5 0.1\n0.2 0.1\n0.4 0.1\n")
    steps, logits = np.float32([[[[10, 0, 0, 5 * np.log(2)]], [[0] * 4]]]), np.float32([[[9, -1, 2], [9, -1, -1]]])
    ((label, index, score, box),) = decoded(
        "mode=bounding_boxes option1=mobilenet-ssd option3=priors.txt::10", steps, logits
    ).result
    assert (label, index, score, *box) == pytest.approx(("2", 2, 1 / (1 + np.exp(-2)), 0.1, 0.6, 0.9, 0.8))
    assert decoded("mode=tensor_region option3=priors.txt option4=100:10", steps, logits)[0].tolist() == [
        [10, 6, 80, 2]
    ]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 3, 1), (3, 1, 2, 0)])
def test_finished_boxes_in_each_usual_order(order):
    arrays = [
        np.float32([[[0, 0.25, 0.5, 1]] * 3]),
        np.float32([[7, 8, 9]]),
        np.float32([[1, 0.25, 1]]),
        np.float32([2]),
    ]
    frame = decoded("mode=bounding_boxes option1=tf-ssd option3=,50", *(arrays[at] for at in order))
    assert frame.result == [("7", 7, 1, (0.25, 0, 1, 0.5))]


def test_segments():
    classes = np.array([[0, 1, 2], [2, 0, 0]])
    scores = np.eye(3, dtype=np.float32)[classes][None]
    assert np.array_equal(decoded("mode=image_segment option1=tflite-deeplab", scores)[0], classes)
    overlay = decoded("mode=image_segment", scores, after="video/x-raw,width=6,height=4 !")
    assert np.array_equal(overlay[0][..., 3] > 0, np.kron(classes, np.ones((2, 2))) > 0)


def test_poses():
    maps, offsets = np.zeros((1, 5, 9, 2), np.float32), np.zeros((1, 5, 9, 4), np.float32)
    maps[0, 1, 2, 0], maps[0, 1, 6, 1], offsets[0, 1, 6] = 9, 9, (0, 0, 0, 10)
    Path("points.txt").write_text("head 1\nfoot 0\n")
    options = "mode=pose_estimation option1=80:40 option2=100:100 option3=points.txt option4=heatmap-offset"
    frame = decoded(options, maps, offsets, after="videoconvert !")
    assert [each[:3] for each in frame.result] == [("head", 0.25, 0.25), ("foot", pytest.approx(0.85), 0.25)]
    assert frame[0].shape == (40, 80, 4) and frame[0][10, 20:68, 3].all() and not frame[0][20:].any()


def test_a_label_is_written_over_its_picture():
    out = play("""videotestsrc pattern=black num-buffers=2 ! tee name=t ! textoverlay name=o ! appsink name=out
        t. ! videoscale ! video/x-raw,width=1,height=1 ! tensor_converter ! tensor_decoder mode=image_labeling
        ! o.text_sink""")["out"]
    assert len(out) == 2 and out[0][0][:8, :8].any() and not out[0][0][50:].any()


def test_octets():
    assert through("tensor_decoder mode=octet_stream", np.int16([1, 2]))[0][0].tolist() == [1, 0, 2, 0]
