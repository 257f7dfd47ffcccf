"""What a vendor's software adds to a chip's time. The toy's clock is 1 GHz, so a nanosecond is a cycle."""

import numpy as np
import pytest

import npusim
from npusim.ir import Builder
from npusim.llm import estimate
from tests.passes.helpers import graph_of, weights
from tests.timing.toy import toy

HALF = {"types.native": ["f16", "i32"], "dma.prefetch": False}
GRAPH = graph_of(lambda b, x: b.softmax(b.matmul(b.reshape(x, shape=(8, 32)), weights(b, 32, 16))), x=(256,))
DECODER = "smollm2-135m:num_hidden_layers=1,vocab_size=512"


def program(**stack):
    return npusim.compile(GRAPH, toy(**HALF), set={"stack": stack}, no_host=True)


def test_calls_and_ops_add_their_time_and_are_shown_apart():
    bare, report = program().estimate(), program(name="Toy", call_seconds=5e-6, op_seconds=1e-6).estimate()
    added = 5000 + 1000 * sum(op.cycles > 0 for op in bare.ops)
    assert (report.cycles, report.stack, report.stack_cycles) == (bare.cycles + added, "Toy", added)
    assert sum(op.stalls.get("stack", 0) for op in report.ops) == added
    assert all(op.busy_cycles + sum(op.stalls.values()) == op.cycles for op in report.ops)
    assert bare.stack_cycles == 0


def test_the_runtime_converts_inputs_and_outputs_without_changing_a_bit():
    converting = program(converts_io=True, input_seconds={"f16": 2e-9}, output_seconds={"f16": 3e-9})
    report, x = converting.estimate(), {"x": np.linspace(-1, 1, 256, dtype=np.float32)}
    assert [op.cycles for op in report.ops if op.op == "cast"] == [2 * 256, 3 * 8 * 16]
    assert (report.complete, report.host_ops) == (True, [])
    np.testing.assert_equal(converting.run(x, strict=True).outputs, program().run(x).outputs)


def test_an_integer_network_is_handed_its_codes():
    options = {"weights": "int8", "activations": "int8:static"}
    ops = npusim.compile(GRAPH, "rk3588", **options).graph.ops
    assert [op.kind for op in ops if op.host] == ["quantize_linear", "dequantize_linear"]


def test_work_inside_a_graph_is_no_conversion():
    b = Builder()
    graph = b.build({"y": b.neg(b.cast(b.exp(b.input("x", (8,))), to="f16"))})
    assert not any(op.host for op in npusim.compile(graph, set={"stack.converts_io": True}).graph.ops)


def test_the_cpu_and_slow_kernels_are_the_stacks_time():
    def busy(report, engine):
        return sum(getattr(op, f"{engine}_cycles") for op in report.ops)

    bare = program().estimate()
    on_cpu, slow = program(cpu_bytes_per_second=8e9).estimate(), program(matrix_efficiency=0.25).estimate()
    assert busy(on_cpu, "vector") == pytest.approx(64 / 8 * busy(bare, "vector"), rel=0.05)
    assert busy(slow, "matrix") == pytest.approx(4 * busy(bare, "matrix"), rel=0.05)
    assert program(vector_efficiency=8 / 64).estimate().cycles == on_cpu.cycles
    assert 0 < on_cpu.stack_cycles < on_cpu.cycles and 0 < slow.stack_cycles < slow.cycles


def test_a_decoder_pays_for_each_token_and_switches_only_in_its_prefill():
    def request(**stack):
        return estimate(DECODER, prompt_tokens=10, new_tokens=4, set={"stack": stack})

    bare, tokens, switches = request(), request(token_seconds=1e-6), request(switch_seconds=1e-6)
    assert tokens.prefill.cycles - bare.prefill.cycles == 10 * 1000
    assert tokens.decode.cycles - bare.decode.cycles == 3 * 1000
    assert switches.prefill.stack_cycles == 1000 * sum(op.macs > 0 for op in bare.prefill.ops)
    assert switches.decode.cycles == bare.decode.cycles
