"""Reads a `.pt2` file without running anything from it.

`torch.export.load` unpickles weights and sample inputs, evaluates sizes as Python, imports what a file names, and
turns its names into source code. So the description is checked first, all that could run is left out, and the
weights are mapped where they lie.
"""

import ast
import io
import json
import re
import struct
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram

from npusim.errors import NpusimError
from npusim.frontends.model_file import ModelFile
from npusim.ir import require
from npusim.limits import MAX_TEXT_BYTES
from npusim.weight_files import WeightFile

_PROGRAM = "models/model.json"
_OPERATOR = re.compile(r"torch\.ops\.(\w+)\.(\w+)(?:\.(\w+))?")
_ARITHMETIC = re.compile(
    r"_operator\.(add|sub|mul|floordiv|truediv|mod|pow|neg|pos|abs|eq|ne|lt|le|gt|ge|and_|or_|lshift|rshift|getitem)"
    r"|math\.(trunc|floor|ceil)|torch\._?sym_[a-z]+"
)
_NAME, _PATH = re.compile(r"\w*"), re.compile(r"[\w.:/ -]*")
_PATH_KEYS = re.compile(r"(parameter|buffer|tensor_constant|custom_obj)_name|fqn")
_SIZE_PARTS = (ast.Expression, ast.Call, ast.Name, ast.Load, ast.Constant, ast.keyword, ast.UnaryOp, ast.USub)
_SIZE_WORDS = re.compile(r"[A-Z]\w*|true|false|oo|int_oo|floor|ceiling")


def read_archive(path: Path) -> tuple[ExportedProgram, WeightFile]:
    file = ModelFile(path)
    try:
        with zipfile.ZipFile(path) as zipped:
            archive = _Archive(zipped, file)
            description = _harmless(archive.json(_PROGRAM))
            weights, constants = (dict(archive.tensors(kind)) for kind in ("weights", "constants"))
        program = serialize.ExportedProgramDeserializer().deserialize(
            serialize._dict_to_dataclass(schema.ExportedProgram, description), weights, constants, None
        )
    except NpusimError:
        raise
    except Exception as error:  # zipfile, json and torch each have their own for a damaged file
        reason = str(error).strip().partition("\n")[0]
        raise NpusimError(
            f"it is no whole program of this PyTorch ({reason}); save it again with torch.export.save"
        ) from None
    return program, file.file


class _Archive:
    def __init__(self, zipped: zipfile.ZipFile, file: ModelFile) -> None:
        self._zipped, self._file = zipped, file
        self._members = {member.filename.partition("/")[2]: member for member in zipped.infolist()}

    def _member(self, name: str) -> zipfile.ZipInfo:
        require(name in self._members, f"it holds no {name}; save an exported program with torch.export.save")
        return self._members[name]

    def json(self, name: str) -> Any:
        require(self._member(name).file_size <= MAX_TEXT_BYTES, f"its {name} is past the limit of size")
        return json.loads(self._zipped.read(self._member(name)))

    def _bytes(self, name: str) -> memoryview:
        member, data = self._member(name), self._file.data
        require(
            member.compress_type == zipfile.ZIP_STORED,
            "it was compressed again; give the file that PyTorch wrote",
        )
        start = member.header_offset + 30 + sum(struct.unpack_from("<HH", data, member.header_offset + 26))
        return memoryview(data)[start : start + member.file_size]

    def tensors(self, kind: str) -> Iterator[tuple[str, torch.Tensor]]:
        for name, entry in self.json(f"data/{kind}/model_{kind}_config.json")["config"].items():
            require(_PATH.fullmatch(name) and entry["tensor_meta"], f"its {name!r} is no tensor")
            data = self._bytes(f"data/{kind}/{entry['path_name']}")
            tensor = _unpickled(name, data) if entry["use_pickle"] else _strided(entry["tensor_meta"], data)
            yield name, torch.nn.Parameter(tensor, requires_grad=False) if entry["is_param"] else tensor


def _strided(meta: dict[str, Any], data: memoryview) -> torch.Tensor:
    dtype = serialize.deserialize_scalar_type(meta["dtype"])
    sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
    if not data:
        return torch.empty(sizes, dtype=dtype, device="cpu" if 0 in sizes else "meta")
    return torch.frombuffer(data, dtype=dtype).as_strided(sizes, strides, meta["storage_offset"]["as_int"])


def _unpickled(name: str, data: memoryview) -> torch.Tensor:
    """torchao's quantised tensors are pickled. It registers their classes as safe to rebuild."""
    with suppress(ImportError):
        import_module("torchao.quantization")
    try:
        tensor: torch.Tensor = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception:
        raise NpusimError(
            f"its {name!r} is a pickle that would run code; if torchao made it, install that"
        ) from None
    return tensor


def _harmless(description: dict[str, Any]) -> dict[str, Any]:
    module = description["graph_module"]
    call = module["module_call_graph"][0]["signature"]
    for side in ("in_spec", "out_spec"):
        version, tree = json.loads(call[side])
        call[side] = json.dumps([version, _plain_tree(tree)])
    module |= {
        "module_call_graph": module["module_call_graph"][:1],
        "metadata": {},
        "treespec_namedtuple_fields": {},
    }
    description |= {"guards_code": [], "verifiers": ["TRAINING"]}
    for name in call.get("forward_arg_names") or ():
        _check("name", name)
    _check("", description)
    return description


def _plain_tree(tree: dict[str, Any]) -> dict[str, Any]:
    """The nesting of arguments or results in dicts and tuples, which need none of the model's own classes."""
    if tree["type"] is None:
        return {"type": None, "context": None, "children_spec": []}
    children, keys = list(map(_plain_tree, tree["children_spec"])), None
    with suppress(TypeError, ValueError):
        keys = json.loads(tree["context"])
    named = isinstance(keys, list) and len(keys) == len(children)
    if named and all(isinstance(key, str) and _PATH.fullmatch(key) for key in keys or ()):
        return {"type": "builtins.dict", "context": json.dumps(keys), "children_spec": children}
    return {"type": "builtins.tuple", "context": "null", "children_spec": children}


def _check(key: str, value: Any) -> None:
    """Refuses text that PyTorch would run, wherever in the description it stands."""
    if isinstance(value, dict):
        if key == "metadata":  # what else a node may carry is resolved to Python objects
            kept = {name: value[name] for name in ("stack_trace", "nn_module_stack") if name in value}
            value.clear()
            value.update(kept)
        for name, inner in value.items():
            _check("name" if key.endswith("_values") else "", name)
            _check(name, inner)
    elif isinstance(value, list):
        for inner in value:
            _check(key, inner)
    elif isinstance(value, str) and not _is_harmless(key, value):
        raise NpusimError(
            f"its {key} {value[:80]!r} is not known to be safe, and loading a model never runs its code"
        )


def _is_harmless(key: str, text: str) -> bool:
    if key in ("target", "as_operator"):
        return bool(_ARITHMETIC.fullmatch(text)) or _is_operator(text)
    if key == "expr_str":
        return _is_size(text)
    if _PATH_KEYS.fullmatch(key):
        return bool(_PATH.fullmatch(text))
    return not key.endswith("name") or bool(_NAME.fullmatch(text))


def _is_operator(text: str) -> bool:
    parts = _OPERATOR.fullmatch(text)
    if parts and parts[1] == "quantized_decomposed":
        import_module("torch.ao.quantization.fx._decomposed")
    found: Any = parts and torch.ops
    for name in filter(None, parts.groups()) if parts else ():
        found = getattr(found, name, None)
    return isinstance(found, torch._ops.OpOverload | torch._ops.HigherOrderOperator)


def _is_size(text: str) -> bool:
    """Whether a symbolic size only calls SymPy's classes, on numbers and the names of symbols."""
    parts = list(ast.walk(ast.parse(text, mode="eval")))
    names = [part.id for part in parts if isinstance(part, ast.Name)]
    texts = [part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)]
    plain = all(re.fullmatch(r"[a-z]{1,2}\d+|[-+\d.e]+", each) for each in texts)
    return (
        plain
        and all(isinstance(part, _SIZE_PARTS) for part in parts)
        and all(map(_SIZE_WORDS.fullmatch, names))
    )
