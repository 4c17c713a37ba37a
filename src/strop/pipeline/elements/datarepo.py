"""Tensors that are kept: in a slot, for the next frame, or in NNStreamer's data files, for training."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from strop.data.storage import reading
from strop.errors import StropError
from strop.graph.types import Array
from strop.pipeline import formats
from strop.pipeline.caps import ANY, AUDIO, TENSORS, VIDEO, Allowed, Caps, parse_caps
from strop.pipeline.element import Element, Source, element, static
from strop.pipeline.elements.converter import from_bytes
from strop.pipeline.elements.files import Draft, Writer
from strop.pipeline.elements.parts import picked
from strop.pipeline.frame import Frame
from strop.pipeline.mailbox import Mailbox
from strop.pipeline.properties import boolean, indices, optional, parsed, path, prop, required, whole
from strop.runtime.tensors import TensorsInfo
from strop.system.files import atomic_write

LONGEST_JSON = 1 << 20


@element("tensor_reposrc")
class SlotSource(Element):
    """Gives zeros, and then each frame that reaches the sink with the same slot."""

    most_inputs = 0
    slot_index = prop(whole(), 0)
    caps = prop(parse_caps, ANY)

    def configure(self, caps: Caps) -> Caps:
        self.carried = self.caps.narrowed(self.wished).fixed()
        if self.carried.tensors is None:
            raise StropError("It needs caps with dimensions and types.")
        _partner(self, SlotSink)
        self.mailbox = Mailbox(self, 2)
        self.mailbox.put(Frame(self.carried.tensors.zeros().arrays))
        return self.carried

    def tasks(self) -> list[Callable[[], None]]:
        return [lambda: self.pump(self.mailbox)]

    def emit(self, frame: Frame, pad: int = 0) -> None:
        self.frames += 1
        super().emit(frame, pad)

    def spent(self) -> int:
        return self.mailbox.waited


@element("tensor_reposink")
class SlotSink(Element):
    most_outputs, takes = 0, (TENSORS,)
    ignored = ("signal-rate", "sync", "async")
    slot_index = prop(whole(), 0)

    def configure(self, caps: Caps) -> Caps:
        self._source: SlotSource = _partner(self, SlotSource)
        wanted = self._source.caps.narrowed(self._source.wished).fixed()
        self._shapes = [each.shape for each in static(wanted).zeros()]
        formats.require_allowed(caps, Allowed.of(dimensions=wanted.value("dimensions"), types=wanted.value("types")))
        return caps

    def receive(self, frame: Frame, pad: int) -> None:
        # It is meant for the next frame, whatever time that has.
        self._source.mailbox.put(Frame(tuple(map(np.reshape, frame.arrays, self._shapes))))

    def finish(self, pad: int) -> None:
        self._source.mailbox.end()
        self.emit_end()


def _partner(own: SlotSource | SlotSink, kind: type[SlotSource | SlotSink]) -> Any:
    found = [each for each in own.runner.elements if isinstance(each, kind) and each.slot_index == own.slot_index]
    if len(found) != 1:
        raise StropError(f"Slot {own.slot_index} must have one tensor_reposrc and one tensor_reposink.")
    return found[0]


@element("datareposrc")
class DataSource(Source):
    location = required(path)
    json = optional(path)
    caps = optional(parse_caps)
    start_sample_index = prop(whole(), 0)
    stop_sample_index = prop(whole(), 0)
    epochs = prop(whole(), 1)
    is_shuffle = prop(boolean, True)
    seed = prop(whole(), 0)
    tensors_sequence = optional(indices)

    def configure(self, caps: Caps) -> Caps:
        notes = self._notes()
        caps = (self.caps or notes["gst_caps"]).fixed()
        if caps.media == VIDEO:
            self._info = TensorsInfo([formats.array_info(caps)])
        elif caps.media == AUDIO:  # a sample is one second
            self._info = TensorsInfo([formats.array_info(caps)._replace(shape=(caps.rate, caps.channels))])
        elif caps.tensors is None:
            raise StropError(f"Samples of {caps} have no fixed size.", remedy="Use tensors with dimensions and types.")
        else:
            self._info = caps.tensors
        with reading(self.location):
            length, self._size = self.location.stat().st_size, sum(self._info.sizes)
        count, spare = divmod(length, self._size)
        if (
            spare
            or not count
            or (notes.get("total_samples", count), notes.get("sample_size", self._size)) != (count, self._size)
        ):
            total = f"{notes.get('total_samples', 'whole')} samples of {notes.get('sample_size', self._size)} bytes"
            raise StropError(f"{self.location} has {length} bytes, which are not {total} of {caps}.")
        self._range = range(self.start_sample_index, (self.stop_sample_index or count - 1) + 1)
        if not self._range or self._range[-1] >= count:
            raise StropError(f"start-sample-index and stop-sample-index must lie from 0 to {count - 1}, in order.")
        return picked(caps, self.tensors_sequence) if self.tensors_sequence else caps

    def _notes(self) -> dict[str, Any]:
        if self.json is None:
            if self.caps is None:
                raise StropError("It needs json=... or caps=... to say what a sample is.")
            return {}
        with reading(self.json), self.json.open("rb") as file:
            notes = json.loads(file.read(LONGEST_JSON))
            if not isinstance(notes, dict) or not isinstance(notes.get("gst_caps"), str):
                raise StropError("It has no gst_caps.")
            counts = {key: parsed(key, whole(), notes[key]) for key in ("total_samples", "sample_size") if key in notes}
            return {"gst_caps": parse_caps(notes["gst_caps"]), **counts}

    def produce(self) -> Generator[Frame]:
        random, numbers = np.random.default_rng(self.seed), np.array(self._range)
        with reading(self.location), self.location.open("rb", buffering=0) as file:
            for _ in range(self.epochs) if self.epochs else itertools.count():
                for number in self._order(numbers, random):
                    file.seek(number * self._size)
                    arrays = from_bytes(np.frombuffer(file.read(self._size), np.uint8), self._info)
                    yield Frame(tuple(arrays[at] for at in self.tensors_sequence) if self.tensors_sequence else arrays)

    def _order(self, numbers: Array, random: np.random.Generator) -> list[int]:
        """Samples that a trainer holds back are shuffled apart from the rest, so that it never trains on them."""
        if self.is_shuffle:
            cuts = {getattr(each, "num_training_samples", 0) for each in self.runner.elements}
            numbers = np.concatenate([random.permutation(part) for part in np.split(numbers, sorted(cuts))])
        return list(map(int, numbers))


@element("datareposink")
class DataSink(Writer):
    takes = (TENSORS, VIDEO)
    json = required(path)
    _draft: Draft | None = None

    def configure(self, caps: Caps) -> Caps:
        self.require_destination(self.json)
        if self.json.resolve() == self.location.resolve():
            raise StropError("location and json must be two files.")
        info = static(caps) if caps.media == TENSORS else TensorsInfo([formats.array_info(caps)])
        self._notes = {"gst_caps": caps.as_text(), "sample_size": sum(info.sizes)}
        self._draft, self._count = self._draft or Draft(self.location), 0
        return caps

    def receive(self, frame: Frame, pad: int) -> None:
        assert self._draft
        self._draft.write(frame)
        self._count += 1

    def close(self) -> None:
        if self._draft and self._count:
            with atomic_write(self.json) as file, self._draft.stack:
                file.write(json.dumps({**self._notes, "total_samples": self._count}, indent=2).encode())
