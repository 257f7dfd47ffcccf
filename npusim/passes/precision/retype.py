"""Runs an op in another dtype. Casts around it keep its type, and cancel between neighbours."""

from collections.abc import Collection, Mapping

from npusim.ir import F16, I32, I64, Builder, DType, Op, Value, definition
from npusim.ir.traits import is_elementwise, is_exact


def fixed_operands(op: Op) -> Collection[int]:
    """The operands that keep their dtype: accumulators, the scales of integer codes, and caches."""
    count, op_def = len(op.operands), definition(op.kind)
    fixed = op_def.places(count, *op_def.fixed) + ((count - 1,) if op.attrs.get("resume") else ())
    if op.kind == "attention":
        fixed += tuple(i for i in (1, 2) if (made := op.operands[i].producer) and made.kind == "update")
    return fixed


def chosen_dtypes(op: Op, fixed: Collection[int]) -> list[DType]:
    """The dtypes in which an op could be told to work: those of its other operands, and its `to`."""
    elements = [x.type.element for index, x in enumerate(op.operands) if index not in fixed]
    return [element for element in (*elements, op.attrs.get("to")) if isinstance(element, DType)]


def cast_from(value: Value) -> Value | None:
    return value.producer.operands[0] if value.producer and value.producer.kind == "cast" else None


def _converted(b: Builder, x: Value, to: DType, reader: Op) -> Value:
    if x.recipe is not None:
        # A tiny constant may guard against zero, as in `x / max(norm, 1e-12)`. Raising it to the least f16 errs by
        # no more than that, unless a product multiplies the error.
        guards = to is F16 and (
            reader.kind in ("add", "sub") or (is_elementwise(reader) and is_exact(reader))
        )
        return b.constant(x.recipe.cast(to, keep_nonzero=guards), x.name)  # unlike the op, it saturates
    x = cast_from(x) or x
    return b.cast(x, to=to, saturate=True) if x.dtype is I64 and to is I32 else b.convert(x, to)


def retyped(b: Builder, op: Op, mapping: Mapping[DType, DType], fixed: Collection[int]) -> list[Value]:
    """The results of `op`, computed with each dtype in `mapping` replaced."""
    operands = list(op.operands)
    for index, x in enumerate(operands):
        if index not in fixed and not x.type.quantised and x.dtype in mapping:
            operands[index] = _converted(b, x, mapping[x.dtype], op)
    attrs = op.attrs
    if attrs.get("to") in mapping:
        attrs = {**attrs, "to": I32 if op.kind == "iota" else mapping[attrs["to"]]}
    idle = op.kind == "cast" and operands[0].dtype is attrs["to"]
    results = operands if idle else b.emit(op.kind, operands, attrs).results
    return [
        new if new.type == old.type else b.cast(new, to=old.dtype) for new, old in zip(results, op.results)
    ]
