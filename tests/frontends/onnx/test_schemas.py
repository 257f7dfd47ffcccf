"""Converters beside the schemas of the onnx package, at every supported opset."""

import numpy as np
import pytest
from onnx import AttributeProto, defs

from npusim.frontends.onnx.registry import CONVERTERS, NEWEST_OPSET, OLDEST_OPSET

STANDARD = sorted(op for domain, op in CONVERTERS if not domain and defs.has(op))
REFUSED = {"Constant": {"sparse_value", "value_string", "value_strings"}}

# Here a converter's default is None, and it works out from the opset or the other inputs what that means.
DERIVED = {"Softmax": {"axis"}, "LogSoftmax": {"axis"}, "Clip": {"min", "max"}}
DERIVED_EVERYWHERE = {"auto_pad", "output_dtype", "precision", "stash_type"}


def schemas(op):
    opsets = [opset for opset in range(OLDEST_OPSET, NEWEST_OPSET + 1) if defs.has(op, opset)]
    return {
        schema.since_version: schema for schema in (defs.get_schema(op, opset) for opset in opsets)
    }.values()


@pytest.mark.parametrize("op", STANDARD)
def test_a_converter_covers_its_schemas(op):
    converter = CONVERTERS["", op]
    for schema in schemas(op):
        assert converter.variadic or schema.max_input <= len(converter.inputs)
        for formal, parameter in zip(schema.inputs, converter.inputs):
            assert not (parameter.required and formal.option == formal.option.Optional)
        for name, attribute in schema.attributes.items():
            if name in converter.ignores | REFUSED.get(op, set()):
                continue
            parameter = converter.attributes[name]
            assert attribute.required or not parameter.required
            if not attribute.default_value.type:
                assert parameter.reader.type == AttributeProto.AttributeType.Value(attribute.type.name)
            elif parameter.default is None:
                assert name in DERIVED.get(op, set()) | DERIVED_EVERYWHERE
            else:
                default = parameter.from_attribute(attribute.default_value)
                assert (
                    np.float32(parameter.default) if parameter.kind is float else parameter.default
                ) == default
