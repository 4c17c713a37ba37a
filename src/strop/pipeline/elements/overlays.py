"""Putting pictures and text on top of a video."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from strop.errors import StropError
from strop.graph.types import Array
from strop.pipeline import formats
from strop.pipeline.caps import TEXT, VIDEO, Allowed, Caps
from strop.pipeline.decoders.base import Canvas
from strop.pipeline.element import Element, Link, Mismatch, element
from strop.pipeline.elements.decoder import Decode
from strop.pipeline.elements.joins import Join
from strop.pipeline.frame import Frame
from strop.pipeline.properties import number, parsed, prop, whole


@dataclass
class Layer:
    zorder: int | None = None
    xpos: int = 0
    ypos: int = 0
    alpha: float = 1.0


class Overlay(Join):
    """One frame for each of the background's, with the nearest in time from every other input."""

    rule = "basepad"

    def configure(self, caps: Caps) -> Caps:
        self._scalers = {pad: formats.Scaler() for pad, link in self.inputs.items() if _is_planar(link.caps)}
        caps = self.inputs[self.base].caps
        wanted = self.wished.pick("format", "RGB")
        self._format = wanted if wanted in formats.PACKED else "RGB"
        return replace(caps, format=self._format)

    def rgba(self, frame: Frame, pad: int) -> Array:
        caps = self.inputs[pad].caps
        if pad in self._scalers:
            picture = self._scalers[pad].fit(formats.picture_of(frame, caps), replace(caps, format="RGBA"))
            return picture.to_ndarray()
        return formats.reordered(frame.loaded()[0], str(caps.format), "RGBA")

    def stack(self, layers: list[tuple[Array, Layer]], frames: dict[int, Frame]) -> Frame:
        from PIL import Image

        caps = self.inputs[self.base].caps
        image = Image.new("RGB", (caps.width, caps.height))
        for pixels, layer in layers:
            top = Image.fromarray(pixels)
            mask = top if layer.alpha >= 1 else Image.fromarray((pixels[..., 3] * max(layer.alpha, 0)).astype(np.uint8))
            image.paste(top, (layer.xpos, layer.ypos), mask)
        result = next((each.result for each in frames.values() if each.result is not None), None)
        return frames[self.base].derive((formats.reordered(np.asarray(image), "RGB", self._format),), result=result)


def _is_planar(caps: Caps) -> bool:
    return caps.media == VIDEO and caps.format not in formats.PACKED


def _offer_canvas(link: Link, size: tuple[int, int]) -> None:
    """A decoder draws at the background's size, which was not known yet when it was first configured."""
    source = link.source
    while not isinstance(source, Decode):
        if len(source.inputs) != 1 or next(iter(source.inputs.values())).caps.media != VIDEO:
            return
        source = next(iter(source.inputs.values())).source
    source.canvas = size
    elements, changed = source.runner.elements, set[Element]()
    for each in elements[: elements.index(link.target)]:  # a tee's other branches get the new size too
        if each is source or any(before.source in changed for before in each.inputs.values()):
            caps = each.configure(next(iter(each.inputs.values())).caps)
            for pad, after in each.outputs.items():
                after.caps = each.output_caps(caps, pad)
            changed.add(each)


@element("compositor", "videomixer")
class Compositor(Overlay):
    """The result has the size and the rate of the lowest layer."""

    takes = (VIDEO,)
    ignored = ("background",)

    def __init__(self, *arguments: Any) -> None:
        self._layers: dict[int, Layer] = {}
        super().__init__(*arguments)

    def assign(self, key: str, value: str) -> None:
        if match := re.fullmatch(r"sink_(\d{1,3})::(zorder|xpos|ypos|alpha)", key):
            read = number if match[2] == "alpha" else whole(-(1 << 16), 1 << 16)
            setattr(self._layers.setdefault(int(match[1]), Layer()), match[2], parsed(key, read, value))
        else:
            super().assign(key, value)

    def open(self) -> None:
        super().open()
        if unknown := self._layers.keys() - self.inputs.keys():
            raise StropError(f"sink_{min(unknown)} has properties, but nothing is linked to it.")
        layers = {pad: self._layers.get(pad, Layer()) for pad in self.inputs}
        self._layers = dict(sorted(layers.items(), key=lambda x: x[0] if x[1].zorder is None else x[1].zorder))
        self.base = next(iter(self._layers))

    def wish(self, pad: int) -> Allowed:
        return Allowed.of(media=VIDEO)

    def configure(self, caps: Caps) -> Caps:
        background = self.inputs[self.base].caps
        for pad in self.inputs.keys() - {self.base}:
            _offer_canvas(self.inputs[pad], (background.width, background.height))
        return super().configure(caps)

    def combine(self, frames: dict[int, Frame], time: int | None) -> Frame:
        return self.stack([(self.rgba(frames[pad], pad), layer) for pad, layer in self._layers.items()], frames)


@element("textoverlay")
class TextOverlay(Overlay):
    most_inputs, pad_names = 2, ("video_sink", "text_sink")
    ignored = ("font-desc", "valignment", "halignment", "shaded-background")
    text = prop(str, "", live=True)

    def wish(self, pad: int) -> Allowed:
        return Allowed.of(media=TEXT if pad else VIDEO)

    def configure(self, caps: Caps) -> Caps:
        for pad, link in self.inputs.items():
            if 0 not in self.inputs or not self.wish(pad).admits(link.caps):
                raise Mismatch("video at video_sink, and text at text_sink", pad=pad)
        return super().configure(caps)

    def combine(self, frames: dict[int, Frame], time: int | None) -> Frame:
        pixels = self.rgba(frames[0], 0)
        canvas = Canvas((pixels.shape[1], pixels.shape[0]))
        if text := frames[1][0].tobytes().decode(errors="replace") if 1 in frames else self.text:
            canvas.caption(text, 0, 0)
        return self.stack([(pixels, Layer()), (canvas.pixels(), Layer())], frames)
