"""`tensor_if`."""

from __future__ import annotations

from collections.abc import Callable

from strop.errors import StropError
from strop.pipeline.caps import Caps
from strop.pipeline.custom import registered
from strop.pipeline.dimensions import reaching
from strop.pipeline.element import Mismatch, TensorElement, element, require_tensors
from strop.pipeline.elements.parts import picked
from strop.pipeline.frame import Frame
from strop.pipeline.properties import choice, indices, number, optional, parsed, prop, whole

OPERATORS: dict[str, Callable[..., bool]] = {
    "EQ": lambda x, a: x == a,
    "NE": lambda x, a: x != a,
    "GT": lambda x, a: x > a,
    "GE": lambda x, a: x >= a,
    "LT": lambda x, a: x < a,
    "LE": lambda x, a: x <= a,
    "RANGE_INCLUSIVE": lambda x, a, b: a <= x <= b,
    "RANGE_EXCLUSIVE": lambda x, a, b: a < x < b,
    "NOT_IN_RANGE_INCLUSIVE": lambda x, a, b: x < a or x > b,
    "NOT_IN_RANGE_EXCLUSIVE": lambda x, a, b: x <= a or x >= b,
}
ACTION = choice("PASSTHROUGH", "SKIP", "TENSORPICK")


def _numbers(value: object) -> list[float]:
    return [number(each) for each in str(value).strip("[]()").split(",")]


@element("tensor_if")
class If(TensorElement):
    most_outputs = 2
    compared_value = prop(choice("A_VALUE", "TENSOR_AVERAGE_VALUE", "CUSTOM"), "A_VALUE")
    compared_value_option = prop(str, "0")
    operator = prop(choice(*OPERATORS), "EQ")
    supplied_value = prop(_numbers, list[float]())
    then = prop(ACTION, "PASSTHROUGH")
    then_option = optional(indices)
    else_ = prop(ACTION, "SKIP")
    else_option = optional(indices)

    def open(self) -> None:
        self._actions = [(self.then, self.then_option), (self.else_, self.else_option)]
        if ("TENSORPICK", None) in self._actions:
            raise StropError("TENSORPICK needs then-option or else-option to say which tensors.")
        if self.compared_value == "CUSTOM":
            predicate = registered(self.compared_value_option).function
            self._test: Callable[[Frame], object] = lambda frame: predicate(frame.sealed())
            return
        if len(self.supplied_value) != (count := 2 if "RANGE" in self.operator else 1):
            raise StropError(f"operator={self.operator} needs supplied-value={'a,b' if count == 2 else 'a'}.")
        place, _, tensor = self.compared_value_option.partition(",")
        if self.compared_value != "A_VALUE":
            place, tensor = "0", place
        self._place = tuple(parsed("compared-value-option", indices, place)[::-1])
        self._tensor = parsed("compared-value-option", whole(), tensor or "0")
        self._test = self._compare

    def _compare(self, frame: Frame) -> bool:
        array = frame.arrays[self._tensor]
        if self.compared_value == "A_VALUE":
            array = reaching(array, len(self._place) - 1)
            value = array[(0,) * (array.ndim - len(self._place)) + self._place]
        else:
            value = array.mean()
        return OPERATORS[self.operator](value, *self.supplied_value)  # NumPy compares floats in the tensor's type

    def configure(self, caps: Caps) -> Caps:
        if self.compared_value != "CUSTOM" and caps.tensors:
            require_tensors(caps, [self._tensor])
            try:
                self._compare(Frame(caps.tensors.zeros().arrays))
            except IndexError:
                raise Mismatch(f"a tensor with a value at {self.compared_value_option}") from None
        return caps

    def output_caps(self, caps: Caps, pad: int) -> Caps:
        action, positions = self._actions[pad]
        return picked(caps, positions) if action == "TENSORPICK" and positions else caps

    def receive(self, frame: Frame, pad: int) -> None:
        output = 0 if self._test(frame) else 1
        action, positions = self._actions[output]
        if action == "SKIP" or output not in self.outputs:
            self.drops += 1
        elif action == "TENSORPICK" and positions:
            self.emit(frame.derive(tuple([frame.arrays[at] for at in positions])), output)
        else:
            self.emit(frame, output)
