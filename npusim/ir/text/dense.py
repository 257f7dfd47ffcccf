"""The numbers of MLIR's attributes: single ones, and `dense<...>` in all its forms."""

import re
from math import prod

import numpy as np

from npusim.errors import NpusimError
from npusim.ir.attributes import require
from npusim.ir.recipes import Held, Recipe, absent
from npusim.ir.text.spelling import DTYPES, unquote
from npusim.ir.text.tree import Dense
from npusim.ir.types import Array, TensorType

_FLOATS = {"f64": np.dtype(np.float64)} | {name: t.numpy for name, t in DTYPES.items() if t.is_float}
_INTEGER = re.compile(r"([su]?)i([1-9][0-9]?)")
_DECIMAL = re.compile(r"[-+]?[0-9]{1,40}")
_ALIGNMENT = 4  # bytes at the start of a resource


def number(digits: str, element: str | None) -> int | float:
    """A literal of a type, or without one of the type that it looks like. A float in hexadecimal is its bits."""
    if digits in ("true", "false"):
        return digits == "true"
    try:
        if "0x" in digits and element in _FLOATS:
            dtype = _FLOATS[element]
            return float(np.array(int(digits, 16), f"u{dtype.itemsize}").view(dtype))
        if element in _FLOATS:
            with np.errstate(over="ignore"):
                return float(np.array(float(digits)).astype(_FLOATS[element]))
        if "0x" in digits or _DECIMAL.fullmatch(digits):
            whole = int(digits, 16 if "0x" in digits else 10)
            return bool(whole) if element == "i1" else whole
        return float(digits)
    except (ValueError, OverflowError):
        raise NpusimError(
            f"expected a number{f' of {element}' * bool(element)}, found {digits[:40]!a}"
        ) from None


def dense_recipe(dense: Dense, type: TensorType) -> Recipe:
    """A constant of this type. One that the printer left out has only its shape."""
    fits = dense.type.shape == type.capacity and not type.quantised and _dtype(dense) == type.dtype.numpy
    require(fits, f"expected the values of {type}, found {dense}")
    if dense.resources is not None and _key(dense) not in dense.resources:
        return absent(
            type, f"the values of {_key(dense)!r} are not in the file; print it with all its constants"
        )
    return Held(dense_array(dense))


def dense_array(dense: Dense) -> Array:
    """Integers of a width that has no dtype, such as `index` and `i48`, come as i64."""
    shape, dtype = dense.type.shape, _dtype(dense)
    require(shape is not None and min(shape, default=0) >= 0, f"expected the sizes of {dense}")
    assert shape is not None
    size = TensorType(shape, DTYPES["i8"]).size  # within the limits
    if dense.resources is not None:
        flat = _from_bytes(_octets(dense.resources.get(_key(dense)))[_ALIGNMENT:], dense, size)
    elif dense.literal.startswith('"'):
        flat = _from_bytes(_octets(dense.literal), dense, size)
    else:
        flat = _from_text(dense, shape)
    require(len(flat) in (1, size), f"expected {size} values in {dense}, found {len(flat)}")
    with np.errstate(over="ignore"):
        flat = flat.astype(dtype)
    return flat.reshape(shape) if len(flat) == size else np.broadcast_to(flat[0], shape)


def _key(dense: Dense) -> str:
    return unquote(dense.literal) if dense.literal.startswith('"') else dense.literal


def _dtype(dense: Dense) -> np.dtype[np.generic]:
    element = dense.type.element
    if element in _FLOATS:
        return _FLOATS[element]
    _width(dense)
    return DTYPES[element].numpy if element in DTYPES else np.dtype(np.int64)


def _width(dense: Dense) -> tuple[int, bool]:
    """The bits of an integer type, and whether it has a sign."""
    match = _INTEGER.fullmatch("i64" if dense.type.element == "index" else dense.type.element)
    require(match and int(match[2]) <= 64, f"the element type of {dense} is not supported")
    assert match
    return int(match[2]), match[1] != "u" and match[2] != "1"


def _wrapped(words: Array, dense: Dense) -> Array:
    """The low bits of each u64, as the type reads them."""
    bits, signed = _width(dense)
    high = words << np.uint64(64 - bits)
    return np.asarray((high.view(np.int64) if signed else high) >> (64 - bits))


def _octets(string: object) -> Array:
    try:
        if isinstance(string, str) and string.startswith('"0x'):
            return np.frombuffer(bytes.fromhex(string[3:-1]), np.uint8)
    except ValueError:
        pass
    raise NpusimError('expected the bytes of a constant, such as "0x0000803F"')


def _from_bytes(octets: Array, dense: Dense, size: int) -> Array:
    """Little-endian elements, or one for all."""
    element, count = dense.type.element, len(octets)
    if element == "i1" and count != size and count == -(-size // 8):  # older releases pack bits
        return np.unpackbits(octets, count=size, bitorder="little")
    width = _FLOATS[element].itemsize if element in _FLOATS else -(-_width(dense)[0] // 8)
    if element not in _FLOATS and count == size * (padded := 1 << (width - 1).bit_length()):
        width = padded  # xDSL's width of i48
    require(count in (width, size * width), f"expected {size * width} bytes in {dense}, found {count}")
    if element in _FLOATS or _width(dense)[0] == 8 * _dtype(dense).itemsize:
        return np.array(octets).view(_dtype(dense))
    return _wrapped(
        np.pad(octets.reshape(-1, width), ((0, 0), (0, 8 - width))).view(np.uint64).ravel(), dense
    )


def _from_text(dense: Dense, shape: tuple[int, ...]) -> Array:
    element, literal = dense.type.element, "".join(dense.literal.split())
    entries = re.findall(r"[^\[\],]+", literal)
    if prod(shape) and (literal.startswith("[") or len(entries) != 1):
        require(
            len(entries) == prod(shape), f"expected {prod(shape)} values in {dense}, found {len(entries)}"
        )
        nesting = ""
        for size in reversed(shape):
            nesting = f"[{','.join([nesting] * size)}]"
        require(
            re.sub(r"[^\[\],]+", "", literal) == nesting,
            f"expected the brackets of {dense} to nest as its axes",
        )
    if element in _FLOATS:
        return np.array([number(entry, element if "x" in entry else None) for entry in entries], np.float64)
    numbers, (bits, signed) = [number(entry, None) for entry in entries], _width(dense)
    least = -(1 << bits - 1) if signed or bits == 1 else 0
    for value in numbers:
        # An integer type without a sign takes both readings of its bits.
        require(
            isinstance(value, int) and least <= value < 1 << bits,
            f"expected values of {element}, found {value}",
        )
    return _wrapped(np.array([value % 2**64 for value in numbers], np.uint64), dense)
