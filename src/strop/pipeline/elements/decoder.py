"""`tensor_decoder`."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np

from strop.pipeline import formats
from strop.pipeline.caps import BYTES, TEXT, VIDEO, Caps
from strop.pipeline.decoders import MODES
from strop.pipeline.dimensions import shape_of, with_rank
from strop.pipeline.element import Mismatch, TensorElement, element, static
from strop.pipeline.frame import Frame
from strop.pipeline.properties import choice, parsed, required


@element("tensor_decoder")
class Decode(TensorElement):
    """Each frame carries its `result`. Its tensor is an overlay if video is wanted downstream, and otherwise data."""

    mode = required(choice(*MODES, "direct_video", "octet_stream"))

    canvas: tuple[int, int] | None = None  # the size of the video that a compositor lays the overlay on

    def __init__(self, *arguments: Any) -> None:
        self._options: dict[int, str] = {}
        super().__init__(*arguments)

    def assign(self, key: str, value: str) -> None:
        if re.fullmatch("option[1-9]", key):
            self._options[int(key[-1])] = value
        else:
            super().assign(key, value)

    def __getitem__(self, key: str) -> Any:
        return self._options.get(int(key[-1])) if re.fullmatch("option[1-9]", key) else super().__getitem__(key)

    def configure(self, caps: Caps) -> Caps:
        if self.mode == "octet_stream":
            return Caps(BYTES, framerate=caps.framerate)
        if self.mode == "direct_video":
            return self._as_video(caps)
        self._decoder = decoder = MODES[self.mode](self._options, caps)
        self._overlay = None
        if self.wished.pick("media") != VIDEO:
            return (
                Caps(TEXT, "utf8", framerate=caps.framerate)
                if self.mode == "image_labeling"
                else caps.with_tensors(None)
            )
        overlay = Caps(VIDEO, "RGBA", *(decoder.size or self.canvas or decoder.natural), framerate=caps.framerate)
        overlay = overlay if decoder.size else self.wished.nearest(overlay, "width", "height")
        self._overlay = overlay.width, overlay.height
        return overlay

    def _as_video(self, caps: Caps) -> Caps:
        _, dtype, given = static(caps)[0]
        self._shape = shape = with_rank(shape_of(given[::-1]), 3)
        usual = {1: "GRAY8", 3: "RGB", 4: "BGRx"}.get(shape[-1], "RGB")
        video = Caps(VIDEO, parsed("option1", choice(*formats.PACKED), self._options.get(1, usual)), shape[1], shape[0])
        if formats.array_info(video)[1:] != (dtype, shape):
            raise Mismatch(f"uint8 {formats.array_info(video).shape[-1]}:WIDTH:HEIGHT for {video.format}")
        return replace(video, framerate=caps.framerate)

    def receive(self, frame: Frame, pad: int) -> None:
        if self.mode == "octet_stream":
            self.emit(frame.derive((np.frombuffer(b"".join(x.tobytes() for x in frame), np.uint8),)))
        elif self.mode == "direct_video":
            self.emit(frame.derive((frame[0].reshape(self._shape),)))
        else:
            result, arrays = self._decoder.decode(frame.real_values(self._decoder.caps.tensors))
            self.emit(
                frame.derive((self._decoder.draw(result, self._overlay),) if self._overlay else arrays, None, result)
            )
