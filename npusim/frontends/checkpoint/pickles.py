"""Finds the tensors in a file from `torch.save`, without torch and without running what the file names."""

import pickle
import struct
import zipfile
from collections import OrderedDict
from os import SEEK_END
from typing import IO, Any, NamedTuple

import msgspec

from npusim.errors import NpusimError
from npusim.frontends.checkpoint.stored import Stored
from npusim.ir import BF16, BOOL, F16, F32, I8, I16, I32, I64, U8, DType, TensorType, require
from npusim.limits import MAX_TEXT_BYTES
from npusim.weight_files import WeightFile

_STORAGES = {
    "FloatStorage": F32, "HalfStorage": F16, "BFloat16Storage": BF16, "CharStorage": I8, "ByteStorage": U8,
    "ShortStorage": I16, "IntStorage": I32, "LongStorage": I64, "BoolStorage": BOOL,
}  # fmt: skip
_OLD_MAGIC = 0x1950A86A20F9469CFC6C


class _Storage(msgspec.Struct, array_like=True, tag="storage"):
    dtype: DType
    key: str
    device: str
    size: int
    view: None = None  # of another storage, which only torch before 0.4 wrote


class _Tensor(NamedTuple):
    storage: _Storage
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


_Tensors = dict[str, _Tensor]
_Spans = dict[str, range]  # the bytes of the file that hold each storage


class _Unpickler(pickle.Unpickler):
    """Gives plain data. A pickle can call only what `find_class` returns, so nothing of torch's is returned."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, start, shape, strides, *_: (storage, start, shape, strides)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGES:
                return _STORAGES[name].value
        raise NpusimError(f"it asks to run {f'{module}.{name}'!r}, but only plain tensors are read")

    def persistent_load(self, storage: Any) -> Any:
        return storage


def pickled_tensors(weights: WeightFile) -> dict[str, Stored]:
    with weights.path.open("rb") as file:
        read = _read_archive if file.peek(2).startswith(b"PK") else _read_stream
        try:
            tensors, spans = read(file)
            return {name: _locate(x, weights, spans[x.storage.key]) for name, x in tensors.items()}
        except NpusimError:
            raise
        except Exception as error:  # pickle documents that damaged data may raise anything
            raise NpusimError(f"it does not hold a dictionary of tensors: {error!r}") from None


def _read_archive(file: IO[bytes]) -> tuple[_Tensors, _Spans]:
    """The format since torch 1.6: a zip archive with a pickle, and an entry for each storage."""
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        require(entries["data.pkl"].file_size <= MAX_TEXT_BYTES, "its list of tensors is too large")
        tensors = msgspec.convert(_Unpickler(archive.open(entries["data.pkl"])).load(), _Tensors)
    spans = {}
    for key in {tensor.storage.key for tensor in tensors.values()}:
        entry = entries[f"data/{key}"]
        require(
            entry.compress_type == zipfile.ZIP_STORED, "its tensors are compressed, which torch never does"
        )
        # The data follow the entry's local header, which ends in two fields of varying length.
        file.seek(entry.header_offset + 26)
        start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        spans[key] = range(start, start + entry.file_size)
    return tensors, spans


def _read_stream(file: IO[bytes]) -> tuple[_Tensors, _Spans]:
    """The older format: five pickles, then each storage after 8 bytes that give its size."""
    require(_Unpickler(file).load() == _OLD_MAGIC, "it is not a file from torch.save")
    _version, _system, loaded, keys = (_Unpickler(file).load() for _ in range(4))
    tensors = msgspec.convert(loaded, _Tensors)
    storages = {tensor.storage.key: tensor.storage for tensor in tensors.values()}
    spans, end = {}, file.tell()
    for storage in map(storages.__getitem__, keys):
        start, end = end + 8, end + 8 + storage.size * storage.dtype.numpy.itemsize
        spans[storage.key] = range(start, end)
    require(end <= file.seek(0, SEEK_END), "it ends before its tensors do")
    return tensors, spans


def _locate(tensor: _Tensor, weights: WeightFile, span: range) -> Stored:
    dtype = tensor.storage.dtype
    offset = span.start + tensor.start * dtype.numpy.itemsize
    stored = Stored(weights, TensorType(tensor.shape, dtype), offset, tensor.strides)
    stored.check_within(span.stop)
    return stored
