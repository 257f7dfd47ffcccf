"""Decoder checkpoints in the layout of transformers. None of a checkpoint's own code ever runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from npusim.errors import suggest
from npusim.frontends.checkpoint.config import Config
from npusim.frontends.checkpoint.decoder import decoder_graph
from npusim.frontends.checkpoint.gguf import read_gguf
from npusim.frontends.checkpoint.modules import Module, described_modules, stored_modules
from npusim.frontends.checkpoint.names import find_checkpoint, find_gguf, is_checkpoint, shipped_shapes
from npusim.frontends.checkpoint.packings import Packings
from npusim.frontends.checkpoint.step import Step
from npusim.frontends.checkpoint.tensors import open_tensors
from npusim.ir import DType, Graph, require
from npusim.ir.decoders import DecoderGraph
from npusim.quant import Format

__all__ = ["Checkpoint", "Step", "is_checkpoint", "load_graph", "open_checkpoint", "shipped_shapes"]


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Graphs of one checkpoint have equal recipes, so their programs share the weights."""

    name: str
    config: Config
    modules: Mapping[str, Module]
    folder: Path | None  # None if there are only shapes
    notes: tuple[str, ...] = ()
    metadata: Mapping[str, Any] | None = None  # of a GGUF file, which then stands in the folder's place

    def graph(self, step: Step) -> DecoderGraph:
        def retyped(dtype: DType, cache: DType | Format) -> DecoderGraph:
            wanted = replace(step, dtype=dtype, cache=cache)
            return graph if wanted == step else self.graph(wanted)

        plain = decoder_graph(self.config, self.modules, step)
        graph = DecoderGraph(
            plain.inputs, plain.ops, plain.outputs, plain.states, retyped=retyped, notes=self.notes
        )
        return graph


def open_checkpoint(model: str | Path, *, weights: bool = True) -> Checkpoint:
    """Opens a folder, a GGUF file, a config.json, a Hugging Face name or a short name.

    Without `weights`, it reads only the config or the file's header.
    """
    if path := find_gguf(str(model)):
        config, tensors, metadata = read_gguf(path)
        modules = stored_modules(config, Packings(None, str(model)), tensors, whole_gammas=True)
        return Checkpoint(str(model), config, modules, path, metadata=metadata)
    config, folder = find_checkpoint(str(model), weights)
    packings, kind = Packings(config.quantization_config, str(model)), config.model_type
    notes = [f"the config's {key!r} is ignored, as {kind} models ignore it" for key in config.ignored]
    if packings.quantises_activations:
        notes.append(
            "the checkpoint's weights keep their codes, but only --activations quantises activations"
        )
    if weights and folder and (stored := open_tensors(folder)):
        return Checkpoint(str(model), config, stored_modules(config, packings, stored), folder, tuple(notes))
    return Checkpoint(str(model), config, described_modules(config, packings), None, tuple(notes))


def load_graph(model: str | Path, shapes: Mapping[str, int | Sequence[int]] | None = None) -> Graph:
    """The graph that gives every token's logits. `shapes` sets `input_ids`, or `batch`, `tokens` and `context`."""
    sizes = {"batch": 1, "tokens": 16, "context": 0}
    for name, given in (shapes or {}).items():
        names = ["batch", "tokens"] if name == "input_ids" else [name]
        values = list(given) if isinstance(given, Sequence) else [given]
        require(
            names[0] in sizes, f"a checkpoint has no size '{name}'; {suggest(name, [*sizes, 'input_ids'])}"
        )
        require(
            len(values) == len(names) and min(values) > 0, f"'{name}' takes a positive {' x '.join(names)}"
        )
        sizes.update(zip(names, values))
    step = Step(sizes["tokens"], sizes["context"] or sizes["tokens"], sizes["batch"], all_logits=True)
    return open_checkpoint(model).graph(step)
