import re
import tomllib

import numpy as np
import pytest

from npusim.errors import NpusimError
from npusim.quant import INT4, Format
from npusim.target import flatten, load_target, parse_settings, shipped_targets, target_keys


@pytest.fixture
def write(tmp_path):
    def write(text, name="chip.toml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", shipped_targets())
def test_every_shipped_number_is_marked(name):
    target = load_target(name)
    stated = flatten(tomllib.loads(shipped_targets()[name].read_text()))
    numbers = [key for key, value in stated.items() if type(value) in (int, float) and key != "format"]
    assert target.name == name
    assert [key for key in numbers if not any(f"{key}.".startswith(f"{s}.") for s in target.sources)] == []


def test_peaks_are_the_published_ones():
    assert load_target("intel-npu3720").macs_per_cycle("i8") == 2 * 2048
    kunlun = load_target("kunlun-r200")
    assert 2 * kunlun.macs_per_cycle("i8") * kunlun.clock_hz == pytest.approx(256e12, rel=0.01)


def test_a_file_extends_its_neighbour_key_by_key(write):
    write('extends = "generic"\ncores = 8\nmatrix.rate.i8 = 4', "base.toml")
    target = load_target(write('extends = "base.toml"\n[matrix]\nrows = 64'))
    assert (target.name, target.cores, target.matrix.rows, target.matrix.columns) == ("chip", 8, 64, 32)
    assert (target.matrix.rate["i8"], target.matrix.rate["f32"]) == (4, 0.5)


def test_overrides_take_units_words_and_numpy_numbers():
    settings = ["scratchpad.bytes=4MiB", "dram.bytes_per_second=51.2GB/s", "matrix.dataflow=output"]
    target = load_target("generic", parse_settings(settings) | {"cores": np.int64(3), "dram.bytes": 1e9})
    assert (target.scratchpad.bytes, target.dram.bytes_per_second) == (4 << 20, 51.2e9)
    assert (target.matrix.dataflow, target.cores, target.dram.bytes) == ("output", 3, 10**9)
    assert load_target(target, {"cores": 3}) == target


def test_a_changed_number_is_no_longer_published():
    target = load_target("intel-npu3720", {"cores": 4, "matrix.rate.i8": 16})
    assert target.source("cores") == target.source("matrix.rate.i8") == "assumed"
    assert target.source("matrix.rate.f16").startswith("published")


def test_a_byte_order_mark_and_crlf_change_nothing(write):
    text = shipped_targets()["generic"].read_text().replace("\n", "\r\n")
    assert load_target(write("\ufeff" + text, "generic.toml")) == load_target("generic")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scratchpad.byts = 1", "did you mean 'scratchpad.bytes'"),
        ("[dma]\nCores = 1", "did you mean 'cores'"),
        ("cores = 0", "cores = 0"),
        ("clock_hz = nan", "clock_hz = nan"),
        ('matrix.dataflow = "ws"', "Choose from input, output, weight"),
        ("matrix.rate.int8 = 2", "Choose from bf16, f16, f32"),
        ("matrix.rate = 2", "is a table"),
        ('types = { native = ["f16"], default_float = "f32" }', "default_float"),
        ('types.native = ["fp16"]', "did you mean 'f16'"),
        ('format = 2\ntypes.missing = ["f32"]', "list what the chip has in types.native"),
        ('ops.primitives = ["elementwize"]', "did you mean 'elementwise'"),
        ("stacks.mine.policy.key_blok = 1", "did you mean 'policy.key_block'"),
        ("stacks.mine.policy.key_block = -1", "under the stack mine: policy.key_block = -1"),
        ('sources.cores = "guessed"', "published"),
        ("vector.cycles.epx = 2", "did you mean 'exp'"),
        ('ops.composites = ["layernorm"]', "did you mean 'layer_norm'"),
        ('ops.missing = ["tanhh"]', "did you mean 'tanh'"),
        ('format = "1"', "without quotes"),
        ("format = 3", "upgrade npusim"),
        ("cores = ", "line 2"),
    ],
)
def test_a_fault_is_named(write, text, message):
    with pytest.raises(NpusimError, match=re.escape(message)):
        load_target(write(f'extends = "generic"\n{text}\n'))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "lacks clock_hz, cores"),
        (b'extends = "chip.toml"', "extends itself"),
        (b'extends = "generik"', "did you mean 'generic'"),
        ("cores = 1".encode("utf-16"), "not UTF-8"),
        (b"#" * (2 << 20), "past the limit"),
    ],
    ids=range(5),
)
def test_a_broken_file_is_refused(write, content, message):
    with pytest.raises(NpusimError, match=message):
        load_target(write(content))


def test_weight_rules():
    weights = load_target("intel-npu3720").weights
    assert weights.allows(Format(INT4), "float")
    assert not weights.allows(Format(INT4, zero="point"), "float")
    assert str(weights.formats[0]) == (
        "int4 per channel or in groups of 128, symmetric, with float or int8 or int16 activations"
    )


def test_every_key_is_described():
    assert all(key.description.endswith(".") for key in target_keys().values())
