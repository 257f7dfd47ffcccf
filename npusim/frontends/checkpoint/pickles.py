"""Finds the tensors in a file from `torch.save`, without torch and without running what the file names."""

import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec

from npusim.errors import NpusimError
from npusim.frontends.checkpoint.stored import Stored
from npusim.ir import BF16, BOOL, F16, F32, I8, I16, I32, I64, U8, DType, TensorType, require
from npusim.limits import MAX_TEXT_BYTES

_STORAGES = {
    "FloatStorage": F32, "HalfStorage": F16, "BFloat16Storage": BF16, "CharStorage": I8, "ByteStorage": U8,
    "ShortStorage": I16, "IntStorage": I32, "LongStorage": I64, "BoolStorage": BOOL,
}  # fmt: skip


class _Tensor(NamedTuple):
    storage: tuple[str, DType, str, str, int]  # a tag, the dtype, the archive's key, the device and the size
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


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


def pickled_tensors(path: Path) -> dict[str, Stored]:
    require(zipfile.is_zipfile(path), "it is not a whole archive as torch 1.6 and later save them")
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        try:
            require(entries["data.pkl"].file_size <= MAX_TEXT_BYTES, "its list of tensors is too large")
            loaded = _Unpickler(archive.open(entries["data.pkl"])).load()
            tensors = msgspec.convert(loaded, dict[str, _Tensor])
            return {name: _locate(tensor, path, file, entries) for name, tensor in tensors.items()}
        except NpusimError:
            raise
        except Exception as error:  # pickle documents that damaged data may raise anything
            raise NpusimError(f"it does not hold a dictionary of tensors: {error!r}") from None


def _locate(tensor: _Tensor, path: Path, file: IO[bytes], entries: dict[str, zipfile.ZipInfo]) -> Stored:
    _, dtype, key, *_ = tensor.storage
    entry = entries[f"data/{key}"]
    require(entry.compress_type == zipfile.ZIP_STORED, "its tensors are compressed, which torch never does")
    # The data follow the entry's local header, which ends in two fields of varying length.
    file.seek(entry.header_offset + 26)
    data = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    offset = data + tensor.start * dtype.numpy.itemsize
    stored = Stored(path, TensorType(tensor.shape, dtype), offset, tensor.strides)
    stored.check_within(data + entry.file_size)
    return stored
