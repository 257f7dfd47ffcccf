"""npusim as a standard ONNX backend: `npusim.onnx_backend.prepare(model).run(inputs)`."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from onnx.backend import base

from npusim.errors import NpusimError
from npusim.frontends.onnx import load_onnx
from npusim.frontends.onnx.registry import NEWEST_OPSET
from npusim.frontends.problems import NeedsConstants
from npusim.ir import Array
from npusim.program import Program, compile


def _array(given: Any) -> Array:
    if isinstance(given, TensorProto):
        return numpy_helper.to_array(given)
    try:
        return np.asarray(given)
    except ValueError:
        raise NpusimError("an input is a sequence of tensors, and only tensors are supported") from None


class _Call:
    """The inputs of one run. Two calls are equal if one program serves both."""

    def __init__(self, inputs: Mapping[str, Array], fixed: frozenset[str]) -> None:
        self.shapes = {name: array.shape for name, array in inputs.items() if name not in fixed}
        self.constants = {name: array.copy() for name, array in inputs.items() if name in fixed}
        values = [(name, array.dtype, array.shape, array.tobytes()) for name, array in self.constants.items()]
        self._key = (*self.shapes.items(), *values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Call) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class BackendRep(base.BackendRep):
    """Compiles when it is called, since the inputs give the shapes. Those that decide a shape become constants."""

    def __init__(
        self, model: ModelProto, threads: int | None, strict: bool, options: Mapping[str, Any]
    ) -> None:
        self._model, self._threads, self._strict, self._options = model, threads, strict, options
        self._initialised = frozenset(tensor.name for tensor in model.graph.initializer)
        self._names = [info.name for info in model.graph.input if info.name not in self._initialised]
        self._deciding: frozenset[str] = frozenset()
        self._compiled = lru_cache(maxsize=8)(self._compile)

    def program(self, inputs: Any) -> Program:
        """The program that `run` uses for these inputs."""
        named = self._named(inputs)
        while True:
            try:
                return self._compiled(_Call(named, self._deciding | self._initialised))
            except NeedsConstants as error:
                if not error.inputs & named.keys() - self._deciding:
                    raise
                self._deciding |= error.inputs

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` are arrays in the model's order, or by name. The outputs can be indexed in both ways."""
        named = self._named(inputs)
        program = self.program(named)
        given = {name: array for name, array in named.items() if name in program.graph.inputs}
        outputs = program.run(given, self._threads, self._strict).outputs
        names = [info.name for info in self._model.graph.output]
        return base.namedtupledict("Outputs", names)(*(outputs[name] for name in names))

    def _named(self, inputs: Any) -> dict[str, Array]:
        if isinstance(inputs, Mapping):
            return {name: _array(given) for name, given in inputs.items()}
        arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(arrays) != len(self._names):
            raise NpusimError(f"the model takes the inputs {self._names}, but got {len(arrays)}")
        return dict(zip(self._names, map(_array, arrays)))

    def _compile(self, call: _Call) -> Program:
        return compile(load_onnx(self._model, call.shapes, constants=call.constants), **self._options)


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(
        cls,
        model: ModelProto,
        device: str = "CPU",
        threads: int | None = None,
        strict: bool = False,
        **options: Any,
    ) -> BackendRep:
        """`threads` and `strict` are those of `Program.run`, and the other options those of `npusim.compile`."""
        if not cls.supports_device(device):
            raise NpusimError(f"npusim runs on the device CPU, not {device!r}; choose the NPU with target=")
        # ONNX's test runner hands a case's tolerances to the backend too.
        options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
        return BackendRep(model, threads, strict, options)

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        named = inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs))
        arrays = {name: _array(given) for name, given in named.items()}
        infos = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        graph = helper.make_graph(
            [node], "node", infos, [ValueInfoProto(name=name) for name in node.output if name]
        )
        opset = helper.make_opsetid("", options.pop("opset_version", NEWEST_OPSET))
        return cls.run_model(helper.make_model(graph, opset_imports=[opset]), arrays, device, **options)


# ONNX's tools take a module with these functions as a backend.
is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
