"""A model's inputs and outputs, or those of the part that the user cuts out of it."""

import os
from collections import ChainMap
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from google.protobuf.message import EncodeError
from numpy.typing import ArrayLike
from onnx import (
    GraphProto,
    ModelProto,
    ValueInfoProto,
    helper,
    shape_inference,
)

from npusim.errors import NpusimError, suggest
from npusim.frontends import Shapes
from npusim.frontends.dataflow import Dataflow
from npusim.frontends.inputs import fixed_input
from npusim.frontends.onnx import converters  # noqa: F401
from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.files import ModelFiles
from npusim.frontends.onnx.inputs import declared_dims, declared_dtype, input_types
from npusim.frontends.onnx.nodes import LOST, LOST_CONSTANT, NodeReader, Scope, is_lost, opsets_of
from npusim.frontends.onnx.order import in_order, reads, writes
from npusim.frontends.onnx.tensors import CODES, TensorReader
from npusim.frontends.problems import Problems, refusing
from npusim.ir import Graph, Held, Recipe, Value, require


def load_onnx(
    source: str | os.PathLike[str] | ModelProto,
    shapes: Shapes | None = None,
    *,
    constants: Mapping[str, ArrayLike] | None = None,
    fuse_functions: bool = False,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
) -> Graph:
    """The graph of an ONNX model, with the options of `npusim.load`. Its weights are not read until they are needed."""
    where = "the model" if isinstance(source, ModelProto) else os.fspath(source)
    files = ModelFiles(None if isinstance(source, ModelProto) else Path(source))
    inputs, outputs = ([names] if isinstance(names, str) else names for names in (inputs, outputs))
    with refusing(where):
        model = source if isinstance(source, ModelProto) else files.parse()
        return _Importer(model, files, fuse_functions, shapes or {}, constants or {}).graph(inputs, outputs)


def import_model(model: ModelProto, shapes: Shapes, constants: Mapping[str, ArrayLike | Recipe]) -> Graph:
    """For another frontend, which may give the model's weights as recipes in the place of inputs."""
    return _Importer(model, ModelFiles(None), False, shapes, constants).graph((), ())


class _Importer:
    """Reads the whole model even if it is cut, because what lies before a cut gives the types and shapes after it."""

    def __init__(
        self,
        model: ModelProto,
        files: ModelFiles,
        fuse_functions: bool,
        shapes: Shapes,
        constants: Mapping[str, ArrayLike | Recipe],
    ) -> None:
        require(model.graph.output, "it holds no graph with an output; export or download it again")
        self._model, self._shapes, self._constants = model, shapes, constants
        self._b = NodeBuilder(TensorReader(files))
        self._reader = NodeReader(model, self._b, fuse_functions)
        self._scope = Scope(ChainMap(), opsets_of(model.opset_import), {}, ())
        require(self._scope.opsets, "it names no opset, so it may be cut short; export or download it again")
        self._found: list[tuple[Sequence[str], Problems]] = []  # with the tensors that are lost to them

    def graph(self, inputs: Sequence[str], outputs: Sequence[str]) -> Graph:
        graph, values, is_cut = self._model.graph, self._scope.values, bool(inputs or outputs)
        nodes, own = in_order(graph.node), [str(info.name) for info in graph.input]
        flow = Dataflow(nodes, reads, writes)
        for name in (*inputs, *outputs):
            if name not in flow.makers and name not in own:
                raise NpusimError(
                    f"no node or input gives a tensor {name!r}; {suggest(name, [*flow.makers, *own])}"
                )
        cuts = set(inputs) - set(own)
        self._reader.initialisers(graph, self._scope)
        self._inputs(cuts)
        self._blame([name for name, value in values.items() if is_lost(value)])
        early = len(self._found)
        for node in nodes:
            self._reader.add(node, self._scope)
            self._blame([name for name in node.output if name not in cuts])
            for name in filter(cuts.__contains__, node.output):
                self._cut(name)
        declared = {str(info.name): info for info in graph.output}
        results = {
            name: self._output(declared.get(name, ValueInfoProto(name=name))) for name in outputs or declared
        }

        lost = {name for name, value in values.items() if is_lost(value)}
        needed = set(flow.behind(results, lambda name: name in lost and name not in cuts))
        problems, refused = Problems(), set[str]()
        for index, (names, found) in enumerate(self._found):
            if not is_cut or not needed.isdisjoint(names):
                problems.extend(found)
                refused.update(names if index >= early else ())
        problems.extend(self._reader.problems)
        if problems:
            reader = self._reader
            varying = {name for name, x in values.items() if x and reader.varies(x) and reader.is_plain(x)}
            typed = not needed & lost & {*own, *cuts}  # or else the first thing to do is to give shapes
            problems.raise_any(
                flow.proposal(list(results), refused, lost, varying, cuts) if typed and refused else ()
            )
        whole = self._b.build(results)
        if not is_cut:
            return whole
        used = {*whole.users, *results.values()}
        kept = {
            name: x
            for name in (*inputs, *own)
            if (x := whole.inputs.get(name)) and (name in inputs or x in used)
        }
        return replace(whole, inputs=kept)

    def _blame(self, names: Sequence[str]) -> None:
        """Sets the latest problems aside, as the reason that these tensors are lost."""
        if self._reader.problems:
            self._found.append((names, self._reader.problems))
            self._reader.problems = Problems()

    def _inputs(self, cuts: Set[str]) -> None:
        infos = {str(info.name): info for info in self._model.graph.input}
        require(
            len(infos) == len(self._model.graph.input), "two of its inputs have the same name; rename one"
        )
        for name in self._constants:
            if name not in infos and name not in cuts:
                raise NpusimError(f"it has no input named {name!r}; {suggest(name, [*infos, *cuts])}")
        # Old exporters list every initialiser as an input too.
        wanted = [
            info for name, info in infos.items() if name in self._constants or name not in self._scope.values
        ]
        self._bind(wanted, {name: shape for name, shape in self._shapes.items() if name not in cuts})

    def _bind(self, infos: Sequence[ValueInfoProto], shapes: Shapes) -> None:
        """Makes each an input of the graph, or a constant if the user has fixed its value."""
        problems, values = self._reader.problems, self._scope.values
        types = input_types([info for info in infos if info.name not in self._constants], shapes, problems)
        for info in infos:
            if (name := str(info.name)) not in self._constants:
                values[name] = (
                    self._b.input(name, known.shape, known.dtype) if (known := types.get(name)) else LOST
                )
                continue
            try:
                given = self._constants[name]
                if not isinstance(given, Recipe):
                    given = Held(fixed_input(declared_dtype(info), declared_dims(info), given))
                values[name] = self._b.constant(given, name)
            except NpusimError as error:
                values[name] = LOST_CONSTANT
                problems.add("input", name, error)

    def _cut(self, name: str) -> None:
        """Puts an input in a tensor's place. It has the tensor's type, as far as that is known."""
        value = self._reader.read(name, self._scope)
        require(self._reader.is_plain(value), f"{name!r} is a sequence or float64; cut the model elsewhere")
        if not is_lost(value):
            dims = [None] * value.rank if name in self._shapes else value.shape
            info = helper.make_tensor_value_info(name, CODES[value.dtype], dims)
        elif name in self._inferred:
            info = self._inferred[name]
            for dim in info.type.tensor_type.shape.dim:
                dim.ClearField("dim_param")
        else:
            raise NpusimError(f"the dtype of {name!r} is not known; state it in the model's value_info")
        self._bind(
            [info], {name: self._shapes[name]} if name in self._shapes.keys() - self._constants.keys() else {}
        )
        self._blame([name])

    @cached_property
    def _inferred(self) -> dict[str, ValueInfoProto]:
        """The types that the model states, and those that ONNX can infer."""
        graph = GraphProto(value_info=self._model.graph.value_info, output=self._model.graph.output)
        with suppress(ValueError, EncodeError, shape_inference.InferenceError):
            graph = shape_inference.infer_shapes(self._model).graph
        return {str(x.name): x for x in (*graph.value_info, *graph.output) if x.type.tensor_type.elem_type}

    def _output(self, info: ValueInfoProto) -> Value:
        try:
            value = self._reader.read(info.name, self._scope)
            require(value not in self._reader.doubles, "it is float64; cast it to float32 before the export")
            require(self._reader.is_plain(value), "it is a sequence, and only tensors are supported")
            typed = info.type.tensor_type.elem_type or info.type.WhichOneof("value") not in (
                None,
                "tensor_type",
            )
            if typed and not is_lost(value) and (declared := declared_dtype(info)) is not value.dtype:
                raise NpusimError(f"it is declared as {declared}, but computed as {value.dtype}")
        except NpusimError as error:
            self._reader.problems.add("output", info.name, error)
            return LOST
        return value
