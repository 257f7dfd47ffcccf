"""Reads a model's structure and leaves its weights in their files.

Protobuf would copy every weight while parsing. So the file is mapped, and the bytes of each large tensor
are cut out before parsing and replaced by an external-data entry that points back at them.
"""

import os
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from npusim.errors import MissingWeights, NpusimError
from npusim.files import spell_name
from npusim.frontends.model_file import ModelFile
from npusim.limits import MAX_NESTING
from npusim.weight_files import Buffer, WeightFile

_LARGE = 4096  # bytes: a shorter message is left as it is

# The protobuf fields that lead to tensors, by the message that they are in.
_LEADS_TO = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {9: "raw data"},
}
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def _share_cache(model: Path, data: Path) -> bool:
    """Whether a file is among the contents of the hub cache that a model is linked from.

    A snapshot links to `blobs/<hash>` in its repository, and that may link on to the cache's `blobs/<xx>/<hash>`.
    """
    store = model.resolve().parent
    return (store.name, store) == ("blobs", data.parent) or any(
        data.parent in (folder.parent / "blobs", folder.parent.parent / "blobs" / data.name[:2])
        for folder in model.parent.resolve().parents
        if folder.name == "snapshots"
    )


class ModelFiles:
    """The file of a model and the weight files beside it. A model given in memory has no path."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._own: ModelFile | None = None
        self._found: dict[str, WeightFile | None] = {}

    def parse(self) -> ModelProto:
        assert self._path is not None
        own = self._own = ModelFile(self._path)
        self._found[spell_name(self._path.name)], self._path = own.file, own.file.path
        try:
            return ModelProto.FromString(self._stripped(own.data, "model", 0, own.file.size, 0))
        except (DecodeError, IndexError):
            raise NpusimError(
                "it is not an ONNX model, or it is cut short; export or download it again"
            ) from None

    def size(self, location: str) -> int | None:
        """The length of a weight file, or None if it is missing."""
        if location not in self._found:
            path = self._checked(location)
            self._found[location] = WeightFile(path) if path and os.path.isfile(path) else None
        found = self._found[location]
        return found.size if found else None

    def contents(self, location: str) -> Buffer:
        found = self._found[location]
        if found is None:
            remedy = "put it beside the model" if self._path else "load the model by its path"
            raise MissingWeights(f"the weights file {location!r} is missing; {remedy}, or use `estimate`")
        return self._own.data if self._own and found.path == self._path else found.mapped()

    def _checked(self, location: str) -> Path | None:
        outside = NpusimError(
            f"its external data {location!r} is outside the model's folder; copy the file into that folder"
        )
        if "\0" in location or Path(location).anchor or os.path.normpath(location).split(os.sep)[0] == "..":
            raise outside
        if self._path is None:
            return None
        path = Path(os.path.realpath(self._path.parent / location))
        if not (path.is_relative_to(self._path.parent.resolve()) or _share_cache(self._path, path)):
            raise outside
        return path

    def _stripped(self, data: Buffer, message: str, at: int, end: int, depth: int) -> bytes:
        """A message in wire format, without the data of its large tensors."""
        if depth > 3 * MAX_NESTING + 5:
            raise NpusimError(f"its branches nest deeper than the limit of {MAX_NESTING}")
        pieces, kept, reference = [], at, b""
        while at < end:
            start = at
            key, at = _varint(data, at)
            if key < 8 or key & 7 not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
                raise DecodeError
            if key & 7 != _DELIMITED:
                at = _varint(data, at)[1] if key & 7 == _VARINT else at + _FIXED_BYTES[key & 7]
                continue
            length, body = _varint(data, at)
            at = body + length
            if length >= _LARGE and at <= end and (inner := _LEADS_TO[message].get(key >> 3)):
                pieces.append(data[kept:start])
                if inner == "raw data":
                    reference = self._reference(body, length)
                else:
                    contents = self._stripped(data, inner, body, at, depth + 1)
                    pieces += [_encoded(key), _encoded(len(contents)), contents]
                kept = at
        if at > end:
            raise DecodeError
        # Of two fields with one number the last counts, and the tensor may state its own data_location.
        return b"".join([*pieces, data[kept:end], reference])

    def _reference(self, offset: int, length: int) -> bytes:
        assert self._path is not None
        tensor = TensorProto(data_location=TensorProto.EXTERNAL)
        for key, value in (("location", spell_name(self._path.name)), ("offset", offset), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))
        return tensor.SerializeToString()


def _varint(data: Buffer, at: int) -> tuple[int, int]:
    """A protobuf integer, and where the next thing starts."""
    value = shift = 0
    while (byte := data[at]) & 0x80:
        value, shift, at = value | (byte & 0x7F) << shift, shift + 7, at + 1
        if shift > 63:
            raise DecodeError
    return value | byte << shift, at + 1


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)
