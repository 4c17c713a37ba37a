"""The grammar, and what is said of a description that cannot work."""

import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx_models import normal
from streams import mean_model, play

from strop import StropError
from strop.pipeline import Pipeline

SOURCE = "videotestsrc num-buffers=1"


@pytest.mark.parametrize(
    "description",
    [
        f"{SOURCE} ! video/x-raw,format=BGR,width=8,height=6 ! appsink name=out",
        "gst-launch-1.0 -v videotestsrc num_buffers = 1 \\\r\n ! 'video/x-raw, format=(string)BGR, width=(int)8,"
        ' height=(int)6, framerate=(fraction)30/1\' !appsink name="out" sync=no',
        f"{SOURCE} ! video/x-raw,format={{BGR,BGRx}},width=[1,8],height=[ 2, 6 ] ! ( queue ! appsink name=out )",
        f"{SOURCE} ! audio/x-raw,rate=8000; video/x-raw,format=BGR,width=8,height=6 ! appsink name=out",
        f't. ! appsink name=out caps="video/x-raw,format=BGR,width=8,height=6"  {SOURCE} ! tee name=t',
        f"{SOURCE} ! capsfilter caps=video/x-raw,format=BGR ! video/x-raw,width=8,height=6 ! appsink name=out",
    ],
)
def test_spellings(description):
    ((pixels,),) = play(description)["out"]
    assert pixels.shape == (6, 8, 3) and pixels[0, -1].tolist() == [255, 0, 0]


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ("", "no elements"),
        (f"{SOURCE} !", "ends with '!'"),
        (f"{SOURCE} ! ! fakesink", "nothing on its left"),
        ('filesrc location="a ! fakesink', "closed quotes"),
        (f"{SOURCE} ! tensor_sinc", "Did you mean 'tensor_sink'"),
        (f"{SOURCE} patern=ball ! fakesink", "videotestsrc0.*Did you mean 'pattern'"),
        (f"{SOURCE} ! queue leaky=3 ! fakesink", "leaky cannot be '3'.*upstream"),
        (f"{SOURCE} ! autovideosink", "filesink location=out.mp4"),
        (f"{SOURCE} fakesink", "linked to nothing"),
        (f"{SOURCE} ! t.", "no element has name=t"),
        (f"{SOURCE} name=v ! fakesink  v. ! fakesink", "A tee makes more"),
        (f"{SOURCE} name=v ! fakesink name=v", "Two elements"),
        ("queue name=q ! tee ! q.", "loop"),
        (f"{SOURCE} ! video/x-raw,width=99999 ! fakesink", "width cannot be"),
        (f"{SOURCE} ! tensor_transform mode=typecast option=int8 ! fakesink", "Put tensor_converter"),
        (f"{SOURCE} ! video/x-raw,width=8 ! video/x-raw,width=9 ! fakesink", "width=8.*width=9.*videoscale"),
        (f"{SOURCE} ! tensor_converter ! tensor_transform mode=arithmetic option=mul:0.5 ! fakesink", "typecast"),
        (f"{SOURCE} ! tensor_converter ! tensor_filter ! fakesink", "needs the property model"),
        (f"{SOURCE} ! tensor_converter ! tensor_filter model=absent.onnx ! fakesink", "tensor_filter0.*absent.onnx"),
        ("filesrc location=absent.mp4 ! decodebin ! fakesink", "Cannot read absent.mp4"),
        ("filesrc location=kept ! decodebin ! fakesink", "Cannot read kept"),
        ("filesrc location=kept ! filesink location=./kept", "would overwrite an input"),
        ("multifilesrc location=f%d.png ! decodebin ! multifilesink location=./f%02d.png", "Another element uses"),
        ("multifilesrc location=f%d.png ! decodebin ! filesink location=f7.png", "Another element uses"),
        (f"{SOURCE} ! tee name=t ! filesink location=f7  t. ! multifilesink location=f%d", "Another element uses"),
        ("v4l2src device=absent ! fakesink", "v4l2src0: Cannot read absent"),
        pytest.param(f"{SOURCE} {'! queue ' * 300}! fakesink", "at most 256", id="long"),
    ],
)
def test_mistakes(description, message):
    Path("kept").write_text("kept")
    with pytest.raises(StropError, match=message):
        Pipeline(description)
    assert [each.read_text() for each in Path().iterdir()] == ["kept"]


def test_the_longest_chain_runs():
    assert len(play(f"{SOURCE} {'! identity ' * 254}! appsink name=out")["out"]) == 1


def test_a_link_error_names_what_mends_it(tmp_path):
    mean_model(tmp_path, normal(1, 3, 6, 8), [2, 3])
    chain = f"{SOURCE} pattern=red ! tensor_converter ! %s tensor_filter model=mean.onnx name=net ! appsink name=out"
    with pytest.raises(StropError) as caught:
        Pipeline(chain % "")
    message = str(caught.value)
    for part in ("tensor_converter0 to net", "uint8[1, 6, 8, 3] (3:8:6:1)", "float32[1, 3, 6, 8] (8:6:3:1)"):
        assert part in message
    mended = play(chain % (re.search("Put '(.*)' between", message)[1] + " !"))
    np.testing.assert_allclose(mended["out"][0][0], [[1, 0, 0]], atol=1e-6)


def test_only_media_needs_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert len(play(f"{SOURCE} ! videoconvert ! tensor_converter ! appsink name=out")["out"]) == 1
    with pytest.raises(StropError, match=r"pip install '\.\[media\]'"):
        Pipeline("filesrc location=a.mp4 ! decodebin ! fakesink")


WORDS = """queue; tee; valve; videoconvert; audioconvert; videorate; tensor_converter; tensor_converter; tensor_mux
tensor_converter input-dim=3:2 input-type=int8; tensor_converter frames-per-tensor=2; tensor_merge option=5
tensor_demux tensorpick=1; tensor_split tensorseg=2,4; tensor_aggregator frames-out=2 frames-dim=4; compositor
tensor_aggregator frames-in=2 concat=false; tensor_if supplied-value=1 operator=NE compared-value-option=2:1
tensor_transform mode=dimchg option=0:3; tensor_transform mode=stand option=default; tensor_crop; textoverlay
tensor_transform mode=padding option=top:1; tensor_transform mode=arithmetic option=per-channel:true@1,add:1@2
tensor_decoder mode=image_labeling; tensor_decoder mode=direct_video; tensor_decoder mode=image_segment; decodebin
tensor_decoder mode=pose_estimation; tensor_decoder mode=bounding_boxes option1=yolov8; tensor_rate framerate=7/1
tensor_decoder mode=bounding_boxes option1=tf-ssd; tensor_decoder mode=octet_stream; input-selector; output-selector
video/x-raw,format=I420; video/x-raw,width=4; audio/x-raw,format=F32LE,rate=8000; other/tensors,format=flexible"""
STARTS = [f"{SOURCE} ! video/x-raw,width=8,height=6", "audiotestsrc num-buffers=1 samplesperbuffer=6"]
STARTS += [f"{each} ! tensor_converter" for each in STARTS]


def test_any_chain_is_refused_or_runs():
    dice, words, ran = random.Random(0), re.split("; |\n", WORDS), 0
    for _ in range(1500):
        description = " ! ".join([dice.choice(STARTS), *dice.choices(words, k=dice.randint(1, 3)), "appsink"])
        try:
            pipeline = Pipeline(description)
        except StropError:
            continue
        with pipeline:
            pipeline.start()
            try:
                assert pipeline.wait(60), description
            except StropError as error:  # flexible tensors are checked as they come
                assert isinstance(error.__cause__, StropError), description
        ran += 1
    assert ran > 100
