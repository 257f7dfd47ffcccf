"""PyTorch programs, against eager PyTorch."""

import json
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import npusim
from npusim.errors import NpusimError

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]
torch = pytest.importorskip("torch")
nn = torch.nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(64, 32), nn.Linear(32, 8)])
        self.norm = nn.BatchNorm1d(32)

    def forward(self, X, gain=2):
        hidden = torch.relu_(self.norm(self.layers[0](X)))
        return {"hidden": hidden, "logits": self.layers[1](hidden) * gain}


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))

    def forward(self, x):
        self.total.add_(x)
        return self.total * 2


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def exported(module, *arguments, **options):
    return torch.export.export(module.eval(), arguments, **options)


def outputs(source, inputs, **options):
    feeds = {name: x.numpy() for name, x in inputs.items()}
    return npusim.compile(npusim.load(source, **options)).run(feeds).outputs


def assert_close(actual, wanted, tolerance=1e-5):
    actual, wanted = np.asarray(actual, np.float32), wanted.detach().float().numpy()
    assert actual.shape == wanted.shape and np.abs(actual - wanted).max() <= tolerance * np.abs(wanted).max()


@pytest.mark.parametrize("saved", [False, True])
def test_names_values_and_lines(saved, tmp_path):
    module, x = Block(), torch.randn(4, 64)
    source = exported(module, x, 3)
    if saved:
        torch.export.save(source, source := tmp_path / "block.pt2")
    found, wanted = outputs(source, {"X": x}), module(x, 3)
    assert list(found) == list(wanted)
    assert_close(found["logits"], wanted["logits"])
    last = npusim.compile(npusim.load(source), weights={"layers.1": "int8"}).estimate().ops[-1]
    line = Block.forward.__code__.co_firstlineno + 2
    assert last.name == "layers.1/linear" and f"layers.1/linear (test_pytorch.py:{line})" in last.sources


@pytest.mark.parametrize("saved", [False, True])
def test_dynamic_shapes(saved, tmp_path):
    module, batch = Block(), torch.export.Dim("batch", max=16)
    source = exported(module, torch.randn(4, 64), dynamic_shapes=({0: batch},))
    if saved:
        torch.export.save(source, source := tmp_path / "block.pt2")
    assert npusim.load(source).inputs["X"].shape == (4, 64)
    x = torch.randn(7, 64)
    assert_close(outputs(source, {"X": x}, shapes={"X": (7, 64)})["logits"], module(x)["logits"])
    with pytest.raises(NpusimError, match="not for 17"):
        npusim.load(source, {"X": (17, 64)})


def test_a_buffer_that_is_updated_can_be_a_state():
    program, x = exported(Counter(), torch.zeros(3)), torch.ones(3)
    assert outputs(program, {"x": x})["output"].tolist() == [4] * 3
    stateful = npusim.compile(npusim.load(program, states=True))
    feeds = {"x": x.numpy(), "total": np.ones(3, np.float32)}
    assert [stateful.run(feeds).outputs["output"][0] for _ in range(2)] == [4, 6]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types(dtype):
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GELU(), nn.LayerNorm(6)).to(getattr(torch, dtype))
    x = torch.randn(1, 3, 8, 8).to(getattr(torch, dtype))
    with torch.no_grad():
        y = torch.compile(module, backend="npusim")(x)
    assert y.dtype == x.dtype
    assert_close(y.float(), module(x), 0.02)


@pytest.mark.parametrize("saved", [False, True])
def test_the_meta_device_gives_cycles_without_weights(saved, tmp_path):
    with torch.device("meta"):
        source = exported(Block(), torch.empty(4, 64))
    if saved:
        torch.export.save(source, source := tmp_path / "block.pt2")
    program = npusim.compile(npusim.load(source))
    real = npusim.compile(npusim.load(exported(Block(), torch.randn(4, 64))))
    assert program.estimate().cycles == real.estimate().cycles
    with pytest.raises(NpusimError, match="meta device"):
        program.run({"X": np.zeros((4, 64))})


def test_weights_that_change_before_the_first_run_are_refused():
    module = nn.Linear(64, 64)
    graph = npusim.load(exported(module, torch.randn(1, 64)))
    nn.init.zeros_(module.weight)
    with pytest.raises(NpusimError, match="'weight' has changed"):
        npusim.compile(graph).run({"input": np.zeros((1, 64))})


def test_compile_follows_shapes_weights_and_buffers():
    module = Block().eval()
    compiled = torch.compile(module, backend="npusim", options={"target": "generic", "threads": 1})
    with npusim.torch_backend.record() as reports:
        for rows in (4, 5, 6):
            x = torch.randn(rows, 64)
            assert_close(compiled(x)["logits"], module(x)["logits"])
        nn.init.ones_(module.layers[0].weight)
        assert_close(compiled(x)["logits"], module(x)["logits"])
    assert [sum(op.macs for op in report.ops) for report in reports] == [n * 2304 for n in (4, 5, 6, 6)]
    assert reports[0].ops[-1].name == "layers.1/linear" and reports[0].weight_bytes > 4 * 2304
    assert any("test_pytorch.py:" in source for source in reports[0].ops[-1].sources)
    counter = torch.compile(Counter(), backend="npusim")
    assert [counter(torch.ones(3))[0].item() for _ in range(3)] == [4, 6, 8]


def test_a_graph_break_gives_two_reports_after_a_plain_import():
    program = """
import torch
def f(x):
    y = x.exp()
    return y.sin() * 2 if y.sum() > 0 else y
run, x = torch.compile(f, backend="npusim", options={"target": "rk3588"}), torch.ones(4)
assert torch.allclose(run(x), f(x), atol=0.01)
import npusim
with npusim.torch_backend.record() as reports:
    run(x)
print(*(report.target for report in reports))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "rk3588 rk3588\n", done.stderr


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(("format", "bits"), [("int8", 8), ("int4", 4), ("dynamic8", 8), ("dynamic4", 4)])
def test_torchao_weights_stay_packed(format, bits, saved, tmp_path):
    from torchao import quantization as ao

    config = {
        "int8": ao.Int8WeightOnlyConfig(),
        "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "dynamic8": ao.Int8DynamicActivationInt8WeightConfig(),
        "dynamic4": ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)),
    }[format]
    module, x = nn.Sequential(nn.Linear(256, 128)), torch.randn(2, 3, 256)
    ao.quantize_(module, config)
    source = exported(module, x)
    if saved:
        torch.export.save(source, source := tmp_path / "quantised.pt2")
    result = npusim.compile(npusim.load(source)).run({"input": x.numpy()})
    assert_close(result.outputs["output"], module(x), 1e-4)
    assert 1 <= result.report.weight_bytes / (256 * 128 * bits / 8) < 1.35
    assert sum(op.dram_bytes for op in result.report.ops) < 256 * 128 * 3
    if not saved:
        with torch.no_grad():
            assert_close(torch.compile(module, backend="npusim")(x), module(x), 1e-4)


def test_pt2e_models_compute_on_codes():
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
    x = torch.randn(2, 3, 8, 8)
    quantiser = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    prepared = prepare_pt2e(exported(module, x).module(), quantiser)
    prepared(x)
    converted = convert_pt2e(prepared)
    program = npusim.compile(npusim.load(torch.export.export(converted, (x,))))
    assert_close(program.run({"input": x.numpy()}).outputs["output"], converted(x), 0.01)
    products = [op for op in npusim.ir.traits.primitives(program.graph.ops) if npusim.ir.traits.is_matrix(op)]
    assert [op.operands[1].dtype for op in products] == ["i8", "i8"]


def test_verify_names_the_module_and_the_line_of_a_bug(cli, tmp_path):
    import onnx

    module, x = Block().eval(), torch.randn(4, 64)
    source, lowered = tmp_path / "block.pt2", tmp_path / "block.onnx"
    torch.export.save(exported(module, x), source)
    torch.onnx.export(module, (x,), lowered, verbose=False)
    assert cli("verify", source, lowered).code == 0
    model = onnx.load(lowered)
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Abs"
    onnx.save(model, lowered)
    outcome = cli("verify", source, lowered)
    assert outcome.code == 1 and f"test_pytorch.py:{Block.forward.__code__.co_firstlineno + 1}" in outcome.out


class _Marks:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_file_cannot_run_code(tmp_path):
    mark, clean = tmp_path / "mark", tmp_path / "clean.pt2"
    torch.export.save(
        exported(Block(), torch.randn(4, 64), dynamic_shapes=({0: torch.export.Dim.AUTO},)), clean
    )
    with zipfile.ZipFile(clean) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    call = json.dumps(f"open({str(mark)!r}, 'w')")[1:-1].encode()
    graph, config = "clean/models/model.json", "clean/data/weights/model_weights_config.json"
    hook = pickle.dumps(_Marks(mark))
    changes = [
        {graph: members[graph].replace(b'"expr_str": "Symbol', b'"expr_str": "' + call + b" and Symbol")},
        {graph: members[graph].replace(b"torch.ops.aten.linear.default", b"torch.save")},
        {graph: members[graph].replace(b'"name": "x"', b'"name": "x=' + call + b'"')},
        {
            config: members[config].replace(b'"use_pickle": false', b'"use_pickle": true'),
            "clean/data/weights/weight_0": hook,
        },
        {"clean/data/sample_inputs/model.pt": hook},
        {graph: members[graph].replace(b'"guards_code": [', b'"guards_code": ["' + call + b'"')},
        {graph: members[graph][:-9]},
    ]
    loaded = []
    for change in changes:
        assert all(members[name] != data for name, data in change.items())
        with zipfile.ZipFile(tmp_path / "changed.pt2", "w") as archive:
            for name, data in (members | change).items():
                archive.writestr(name, data)
        try:
            loaded.append(bool(npusim.load(tmp_path / "changed.pt2")))
        except NpusimError:
            loaded.append(False)
    assert loaded == [False] * 4 + [True] * 2 + [False] and not mark.exists()


class BiasedAttention(nn.Module):
    """As in T5, BEiT and Swin."""

    def __init__(self):
        super().__init__()
        self.project, self.bias = nn.Linear(32, 32), nn.Parameter(torch.randn(1, 4, 12, 12))

    def forward(self, x):
        heads = self.project(x).view(1, 12, 4, 8).transpose(1, 2)
        y = nn.functional.scaled_dot_product_attention(heads, heads, heads, self.bias * 2)
        return y.transpose(1, 2).contiguous().view(1, 12, 32)


class Inverse(nn.Module):
    def forward(self, x):
        return (1.0 - (x > 0).long()) * x


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("kind", [BiasedAttention, Inverse])
def test_programs_at_which_the_onnx_exporter_stops(kind, gradients):
    module, x = kind(), torch.randn(1, 12, 32)
    with torch.set_grad_enabled(gradients):
        graph = npusim.load(exported(module, x))
    actual = npusim.compile(graph).run({"x": x.numpy()}).outputs["output"]
    np.testing.assert_allclose(actual, module(x).detach().numpy(), atol=1e-5)


def _assigned(x):
    y = x.clone()
    y[x > 0], y[:, x[0, :, 0] < 0] = 3, -2
    return y


PLACES = (torch.arange(2 * 6 * 8).reshape(2, 6, 8) // 8) % 4
CALLS = {
    "a divisor": lambda x: nn.functional.avg_pool2d(x, 3, 2, 1, count_include_pad=False, divisor_override=2),
    "a divisor in 3D": lambda x: nn.functional.avg_pool3d(x[None], (2, 3, 2), divisor_override=1),
    "a scattered mean": lambda x: x.scatter_reduce(1, PLACES, x * 2, "mean"),
    "a mean without the start": lambda x: x.scatter_reduce(1, PLACES, x * 2, "mean", include_self=False),
    "assignment by a mask": _assigned,
    "attention without heads": lambda x: nn.functional.scaled_dot_product_attention(
        x, x, x * 2, is_causal=True
    ),
    "attention at the end": lambda x: nn.functional.scaled_dot_product_attention(*[x[None]] * 3),
}


@pytest.mark.parametrize("name", CALLS)
def test_respelled_calls_agree_with_eager(name):
    x = torch.randn(2, 6, 8)
    with npusim.torch_backend.record() as reports:
        torch.testing.assert_close(torch.compile(CALLS[name], backend="npusim")(x), CALLS[name](x))
    assert len(reports) == 1


def test_label_smoothing_is_refused_and_not_dropped():
    x, labels = torch.randn(4, 5), torch.arange(4)
    with pytest.raises(NpusimError, match="label_smoothing"):
        npusim.load(exported(nn.CrossEntropyLoss(label_smoothing=0.1), x, labels))
