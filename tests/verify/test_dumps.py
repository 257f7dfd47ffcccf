"""Dumps from another runtime: ONNX Runtime stands in for the board."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest

import npusim
from benchmarks import quantised
from benchmarks.quantised import changed, dump_of, samples_for, small_cnn
from npusim.verify import verify
from tests.guides import follow

MODEL = small_cnn()
FEEDS, *SAMPLES = samples_for(MODEL, np.random.default_rng(0), 9)
SOURCE, RIGHT = npusim.load(MODEL), dump_of(MODEL, FEEDS)
WRONG = dump_of(changed(MODEL, "c6", lambda x: x * 1.01), FEEDS)


@cache
def integer_model(scheme):
    return quantised.quantised(MODEL, SAMPLES, scheme)


def last(x):
    return np.moveaxis(x, 1, -1)


def blocked(x):
    padded = np.pad(x, [(0, 0), (0, -x.shape[1] % 12), (0, 0), (0, 0)])
    return np.moveaxis(padded.reshape(1, -1, 12, *x.shape[2:]), 2, -1)


LAYOUTS = {
    "as it is": lambda x: x,
    "channels last": last,
    "no batch": lambda x: last(x)[0],
    "padded": lambda x: np.pad(last(x), [(0, 0)] * 3 + [(0, 5)]),
    "blocks": blocked,
    "raw": lambda x: last(x).tobytes(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_wrong_op_is_named_in_any_layout(layout):
    right, wrong = (
        {name: LAYOUTS[layout](x) if x.ndim == 4 else x for name, x in dump.items()}
        for dump in (RIGHT, WRONG)
    )
    verdict = verify(SOURCE, dump=right)
    assert verdict.ok and len(verdict.layers) == len(MODEL.graph.node)
    (fault,) = verify(SOURCE, dump=wrong).faults
    assert (fault.stage, fault.op, fault.sources) == ("dump", "conv4", ["conv4"])


@pytest.mark.parametrize("first", range(3))
def test_it_is_named_from_every_third_tensor(first):
    right, wrong = (dict(list(dump.items())[1 + first :: 3]) for dump in (RIGHT, WRONG))
    assert verify(SOURCE, dump=right, inputs=FEEDS).ok
    (fault,) = verify(SOURCE, dump=wrong, inputs=FEEDS).faults
    assert fault.op == "conv4" and "conv4" in fault.sources and len(fault.sources) <= 3


def test_half_precision_is_recognised():
    def halved(dump):
        return {name: x.astype(np.float16).astype(np.float32) for name, x in dump.items()}

    verdict = verify(SOURCE, dump=halved(RIGHT))
    assert verdict.ok and "f16" in verdict.notes[0]
    wrong = dump_of(changed(MODEL, "c6", lambda x: x * 1.1), FEEDS)
    assert [fault.op for fault in verify(SOURCE, dump=halved(wrong)).faults] == ["conv4"]


@pytest.mark.parametrize("names", [list(RIGHT)[1:], ["gemm12_out"]], ids=["all", "the output"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_zeros_are_never_accepted(names, dtype):
    assert not verify(SOURCE, dump={x: np.zeros_like(RIGHT[x], dtype) for x in names}, inputs=FEEDS).ok


@pytest.mark.parametrize("scheme", ["qdq-channel", "operators"])
@pytest.mark.parametrize("every", [1, 3])
def test_codes_are_checked(scheme, every):
    def codes(model):
        return dict([each for each in dump_of(model, FEEDS).items() if each[1].dtype.itemsize == 1][::every])

    model = integer_model(scheme)
    assert verify(npusim.load(model), dump=codes(model), inputs=FEEDS).ok
    (fault,) = verify(
        npusim.load(model), dump=codes(changed(model, "c6_scale", lambda x: x * 1.2)), inputs=FEEDS
    ).faults
    assert any(node.startswith("conv4") for node in fault.sources)


def test_a_board_that_rounds_otherwise_needs_one_code():
    model = integer_model("operators")
    dump = dump_of(changed(model, "c6_scale", lambda x: x * 1.002), FEEDS)
    assert verify(npusim.load(model), dump=dump).fault.allowance == "conv4_quant=1code"
    assert verify(npusim.load(model), dump=dump, allow={"*": "1code"}).ok


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    np.savez("x.npz", **FEEDS)
    np.savez("samples.npz", x=np.concatenate([sample["x"] for sample in SAMPLES]))


@pytest.mark.usefixtures("folder")
def test_run_dumps_each_fused_op_under_the_models_names(cli):
    plain = cli("run", "m.onnx", "--input", "x.npz", "--json")
    assert cli("run", "m.onnx", "--input", "x.npz", "--json", "--dump", "d.npz") == plain
    dump = np.load("d.npz")
    assert len(dump) == 1 + len(json.loads(plain.out)["ops"]) < len(RIGHT)
    for name in dump.keys() & RIGHT.keys():
        np.testing.assert_allclose(dump[name], RIGHT[name], atol=2e-5)
    assert {"x", "relu1_out", "clip3_out", "relu6_out", "gemm12_out"} <= dump.keys()


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize(
    "options", ["", "--amp fp16", "--weights int8 --activations int8:static --calibration samples.npz"]
)
def test_our_own_dump_passes_under_the_same_options(cli, options):
    assert cli("run", "m.onnx", "--dump", "d.npz", *options.split()).code == 0
    assert "relu6_out" in np.load("d.npz")
    code, out, _ = cli("verify", "m.onnx", "--dump", "d.npz", "--json", *options.split())
    assert code == 0 and len(json.loads(out)["layers"]) == len(np.load("d.npz")) - 1


@pytest.mark.usefixtures("folder")
def test_files_may_be_numbered_raw_or_named(cli):
    Path("board").mkdir()
    for index, (name, x) in enumerate(WRONG.items()):
        np.save(f"board/{index:03}-{name}.npy", x) if index % 2 else x.tofile(f"board/{name}.bin")
    Path("board/notes.txt").write_text("not a tensor")
    np.save("a.npy", WRONG["clip3_out"])
    np.save("b.npy", WRONG["conv4_out"])
    for files in (["board"], sorted(Path("board").glob("*.[bn]*")), ["clip3_out=a.npy", "conv4=b.npy"]):
        code, out, _ = cli("verify", "m.onnx", "--dump", *files)
        assert code == 1 and "FAILED: the board breaks conv 'conv4'" in out


@pytest.mark.parametrize(
    ("dump", "message"),
    [
        ({}, "it is empty"),
        ({"conv4_outt": RIGHT["conv4_out"]}, "did you mean 'conv4_out'"),
        ({"conv4_out": RIGHT["conv4_out"]}, "needs the inputs x"),
        ({"conv4_out": np.ones(7)}, r"shape \[7\]"),
        ({"conv4_out": b"abc"}, "3 bytes"),
        (FEEDS | {"conv0_out": RIGHT["conv0_out"].astype(np.int8)}, "give the quantised model"),
    ],
)
def test_a_dump_that_cannot_be_checked_is_refused(dump, message):
    with pytest.raises(npusim.NpusimError, match=message):
        verify(SOURCE, dump=dump)


def test_the_guide_goes_from_a_dump_to_the_op_at_fault(tmp_path):
    assert follow("docs/guides/board-gives-other-values.md", tmp_path) == [0, 1, 1, 1, 0, 0]
