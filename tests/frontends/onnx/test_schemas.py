"""Converters beside the schemas of the onnx package, at every supported opset."""

import numpy as np
import pytest
from onnx import AttributeProto, defs
from onnxruntime.capi._pybind_state import get_all_operator_schema

from npusim.frontends.onnx.registry import CONVERTERS, NEWEST_OPSET, OLDEST_OPSET
from tests.frontends.onnx.models import assert_like_runtime, normal

STANDARD = sorted(op for domain, op in CONVERTERS if not domain and defs.has(op))
REFUSED = {"Constant": {"sparse_value", "value_string", "value_strings"}}

# Here a converter's default is None, and it works out from the opset or the other inputs what that means.
DERIVED = {"Softmax": {"axis"}, "LogSoftmax": {"axis"}, "Clip": {"min", "max"}}
DERIVED |= {"Hardmax": {"axis"}, "DFT": {"axis"}, "GridSample": {"mode"}}
DERIVED_EVERYWHERE = {
    "auto_pad",
    "output_dtype",
    "precision",
    "stash_type",
    "direction",
    "layout",
    "activations",
}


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


def test_every_attribute_that_onnx_runtime_declares_is_taken_at_its_default():
    checked = 0
    for schema in get_all_operator_schema():
        converter = CONVERTERS.get((schema.domain, schema.name))
        if converter and (schema.domain or not defs.has(schema.name)):
            assert set(schema.attributes) <= {*converter.attributes, *converter.ignores}, schema.name
            defaults = {
                name: AttributeProto.FromString(a._default_value) for name, a in schema.attributes.items()
            }
            checked += len(converter.read({name: a for name, a in defaults.items() if a.type}))
    assert checked > 40


def test_an_empty_string_leaves_a_choice_at_its_default():
    assert_like_runtime("MaxPool", [normal(1, 1, 5)], kernel_shape=[2], pads=[1, 0], auto_pad="")
