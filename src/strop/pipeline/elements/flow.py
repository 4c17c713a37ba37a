"""Elements that steer frames of any kind, and leave them as they are."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import Any

from strop.errors import StropError
from strop.pipeline import formats
from strop.pipeline.caps import VIDEO, Allowed, Caps, parse_caps
from strop.pipeline.element import MANY, Element, Mismatch, element
from strop.pipeline.frame import Frame
from strop.pipeline.mailbox import Mailbox
from strop.pipeline.properties import boolean, choice, fraction, optional, prop, required, whole

LONGEST_GAP = 60 * 10**9  # a longer jump in time is a new start, and is not filled with repeats


@element("identity")
class Identity(Element):
    pass


@element("capsfilter")
class CapsFilter(Element):
    caps = required(parse_caps)

    def wish(self, pad: int) -> Allowed:
        return self.caps.narrowed(self.wished)

    def configure(self, caps: Caps) -> Caps:
        formats.require_allowed(caps, self.caps)
        return caps


@element("queue", "queue2")
class Queue(Element):
    changes_thread = True
    ignored = ("flush-on-eos",)
    max_size_buffers = prop(whole(), 200)
    max_size_bytes = prop(whole(), 10 << 20)
    max_size_time = prop(whole(), 10**9)
    leaky = prop(choice("no", "upstream", "downstream"), "no")

    def open(self) -> None:
        self._mailbox = Mailbox(self, self.max_size_buffers, self.max_size_bytes, self.max_size_time, self.leaky)

    def tasks(self) -> list[Callable[[], None]]:
        return [lambda: self.pump(self._mailbox)]

    def receive(self, frame: Frame, pad: int) -> None:
        self._mailbox.put(frame)

    def resume(self, pad: int) -> None:
        self._mailbox.resume()

    def finish(self, pad: int) -> None:
        self._mailbox.end()

    def spent(self) -> int:
        return self._mailbox.waited


@element("tee")
class Tee(Element):
    most_outputs = MANY

    def receive(self, frame: Frame, pad: int) -> None:
        for output in self.outputs:
            self.emit(frame, output)


@element("valve")
class Valve(Element):
    drop = prop(boolean, False, live=True)

    @property
    def is_open(self) -> bool:
        """A closed valve drops frames; it does not hold them."""
        return not self.drop

    @is_open.setter
    def is_open(self, value: bool) -> None:
        self.drop = not value

    def receive(self, frame: Frame, pad: int) -> None:
        if self.drop:
            self.drops += 1
        else:
            self.emit(frame)


class Switch(Element):
    active_pad = prop(str, "", live=True)

    def open(self) -> None:
        side, links = ("sink", self.inputs) if self.most_inputs > 1 else ("src", self.outputs)
        self._numbers = {f"{side}_{number}": number for number in links}
        self.pads = list(self._numbers)
        self.change("active_pad", self.active_pad or self.pads[0])

    def select(self, pad: str) -> None:
        self["active-pad"] = pad

    def change(self, attribute: str, value: Any) -> None:
        if value not in self._numbers:
            raise StropError(f"There is no pad {value!r}.", remedy=f"Choose one of {self.pads}.")
        self.active_pad, self._active = value, self._numbers[value]


@element("input-selector")
class InputSelector(Switch):
    most_inputs = MANY
    ignored = ("sync-streams", "sync-mode", "cache-buffers")

    def configure(self, caps: Caps) -> Caps:
        self._turn = threading.RLock()
        for pad, link in self.inputs.items():
            if link.caps.at_rate(caps.framerate).as_text() != caps.as_text():
                raise Mismatch(f"{caps}, as at its first input", remedy=formats.converter_for(caps), pad=pad)
        return (
            caps
            if all(link.caps.framerate == caps.framerate for link in self.inputs.values())
            else caps.at_rate(Fraction(0))
        )

    def receive(self, frame: Frame, pad: int) -> None:
        if pad != self._active:
            self.drops += 1
            return
        with self._turn:
            self.emit(frame)

    def finish(self, pad: int) -> None:
        if self.inputs[self._active].ended:
            with self._turn:
                self.emit_end()

    def change(self, attribute: str, value: Any) -> None:
        if value in self._numbers and self.inputs[self._numbers[value]].ended:
            raise StropError(f"The stream at {value} has ended.")
        super().change(attribute, value)


@element("output-selector")
class OutputSelector(Switch):
    most_outputs = MANY
    ignored = ("pad-negotiation-mode",)

    def receive(self, frame: Frame, pad: int) -> None:
        self.emit(frame, self._active)


@element("imagefreeze")
class Freeze(Element):
    """Repeats its first picture. At a rate of 0/1 it gives it once."""

    takes, changes_thread = (VIDEO,), True
    num_buffers = prop(whole(-1), -1)
    is_live = prop(boolean, False)

    def wish(self, pad: int) -> Allowed:
        return _at_any_rate(self.wished)

    def configure(self, caps: Caps) -> Caps:
        asked = self.wished.pick("framerate")
        self._caps = caps.at_rate(asked if asked == 0 else self.wished.pick("framerate", Fraction(25)))
        self._mailbox, self._sent = Mailbox(self, 1), 0
        self._still: Frame | None = None
        return self._caps

    def receive(self, frame: Frame, pad: int) -> None:
        if self.frames == 1:
            self._mailbox.put(frame)
        else:
            self.drops += 1

    def finish(self, pad: int) -> None:
        self._mailbox.end()

    def tasks(self) -> list[Callable[[], None]]:
        return [self._repeat]

    def _repeat(self) -> None:
        self._resume_downstream()
        rate = self._caps.framerate
        while self.runner.playing:
            if self._still is None:
                self._still = self._mailbox.get()
                if self._still is None and self._mailbox.ended and not len(self._mailbox):
                    self.emit_end()
                    return
            elif self._sent == self.num_buffers or (self._sent and not rate):
                self.emit_end()
                return
            else:
                time, self._sent = int(self._sent * 10**9 / (rate or 1)), self._sent + 1
                if self.is_live:
                    self.runner.sleep(time)
                self.emit(self._still.at(time))


def _at_any_rate(allowed: Allowed) -> Allowed:
    return Allowed(*({k: v for k, v in each.items() if k != "framerate"} for each in allowed.options))


@element("tensor_rate", "videorate")
class Rate(Element):
    """Each tick of the new rate gets the latest frame."""

    ignored = ("throttle",)
    framerate = optional(fraction)
    drop_only = prop(boolean, False)
    out = prop(whole(), 0)
    duplicate = prop(whole(), 0)

    def __getitem__(self, key: str) -> Any:
        return {"in": self.frames, "drop": self.drops}[key] if key in ("in", "drop") else super().__getitem__(key)

    def wish(self, pad: int) -> Allowed:
        return _at_any_rate(self.wished)

    def configure(self, caps: Caps) -> Caps:
        self._rate = self.framerate or self.wished.pick("framerate", caps.framerate)
        self._step = caps.period
        self._last: Frame | None = None
        self._origin = self._ticks = self._uses = self._latest = 0
        return replace(caps, framerate=self._rate)

    def receive(self, frame: Frame, pad: int) -> None:
        if not self._rate:
            self.out += 1
            self.emit(frame)
            return
        time = self.runner.now() if frame.time is None else frame.time
        if self._last is None or abs(time - self._latest) > LONGEST_GAP:
            self._origin, self._ticks = time, 0
        # The slack keeps rounded times from missing their tick.
        slack = self._step // 4 or 1000
        self._fill(time - slack)
        self._retire()
        self._last, self._latest, self._uses = frame, time, 0
        self._fill(time + slack)

    def finish(self, pad: int) -> None:
        self._fill(self._latest + self._step * 3 // 4)
        self._retire()
        self.emit_end()

    def _fill(self, until: int) -> None:
        while self._last is not None and (tick := self._origin + int(self._ticks * 10**9 / self._rate)) < until:
            self._ticks += 1
            if not (self._uses and self.drop_only):
                self.out, self.duplicate, self._uses = self.out + 1, self.duplicate + bool(self._uses), self._uses + 1
                self.emit(self._last.at(tick))

    def _retire(self) -> None:
        self.drops += self._last is not None and not self._uses
