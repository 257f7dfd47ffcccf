"""What a model keeps from one run to the next: the states of recurrent ops, and resource variables."""

from collections.abc import Hashable

from npusim.errors import NpusimError
from npusim.ir import Builder, TensorType, Value, require
from npusim.ir.names import Names


class Variables:
    """Each run starts them afresh, or with `as_states` takes them as inputs and gives their next values."""

    def __init__(self, b: Builder, as_states: bool) -> None:
        self._b, self._as_states = b, as_states
        self._numbers: dict[Hashable, int] = {}
        self._names: list[str] = []
        self._values: dict[int, Value] = {}
        self._inputs: dict[int, Value] = {}

    def number(self, key: Hashable, name: str) -> int:
        """Equal keys are one variable."""
        if key not in self._numbers:
            self._numbers[key] = len(self._names)
            self._names.append(name)
        return self._numbers[key]

    def start(self, number: int, value: Value) -> None:
        """Gives a variable the value that it has before the first run, unless it has one."""
        if number in self._values:
            return
        if self._as_states:
            name = _free(self._names[number], self._b.inputs)
            value = self._inputs[number] = self._b.input(name, value.shape, value.dtype)
        self._values[number] = value

    def restart(self) -> None:
        """What has been written so far is the state before the first run."""
        for number in [number for number in self._values if number not in self._inputs]:
            self.start(number, self._values.pop(number))

    def read(self, number: int) -> Value:
        if number not in self._values:
            raise NpusimError("its variable has no value yet; give the variable an initial one")
        return self._values[number]

    def write(self, number: int, value: Value) -> None:
        require(0 <= number < len(self._names), "its resource is no variable")
        self._values[number] = value

    @property
    def snapshot(self) -> dict[int, Value]:
        return dict(self._values)

    def finish(self, outputs: dict[str, Value]) -> dict[str, str]:
        """Adds the next value of each state to `outputs`, and pairs their names."""
        pairs = {}
        for number, first in self._inputs.items():
            last, kept = self._values[number], TensorType(first.shape, first.dtype)
            require(last.type == kept, f"the variable {first.name!r} changes from {kept} to {last.type}")
            pairs[first.name] = _free(f"{first.name}.next", outputs)
            outputs[pairs[first.name]] = last
        return pairs


def _free(name: str, taken: dict[str, Value]) -> str:
    names = Names()
    for other in taken:
        names.claim(other)
    return names.claim(name)
