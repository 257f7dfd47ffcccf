import json
from math import ceil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npusim
from npusim import NpusimError
from npusim.target import load_target

GEMM = "Layer,M,N,K,\nfirst,22,11,27,\nsecond,1,96,80,\n"
CONV = "Layer name, IFMAP Height, IFMAP Width, Filter Height, Filter Width, Channels, Num Filter, Strides,\n"
CONFIG = "[architecture_presets]\nArrayHeight: 4\nArrayWidth = 6\nDataflow : ws\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("scalesim")


def layers(folder, topology, config=CONFIG):
    (folder / "net.csv").write_bytes(topology.encode())
    (folder / "array.cfg").write_text(config)
    return npusim.compile(npusim.load(folder / "net.csv"), folder / "array.cfg").estimate().ops


def closed_form(dataflow, m, n, k, rows=4, columns=6):
    down, across, streamed = {"ws": (k, n, m), "os": (m, n, k), "is": (k, m, n)}[dataflow]
    load = 0 if dataflow == "os" else rows
    return ceil(down / rows) * ceil(across / columns) * (load + rows + columns + streamed - 2)


SIZES, DATAFLOWS = st.integers(1, 300), st.sampled_from(["ws", "os", "is"])


@given(DATAFLOWS, SIZES, SIZES, SIZES)
def test_gemms_take_the_closed_form(folder, dataflow, m, n, k):
    (op,) = layers(folder, f"L,M,N,K\nlayer,{m},{n},{k}", CONFIG.replace("ws", dataflow))
    assert (op.name, op.macs) == ("layer", m * n * k)
    assert op.cycles == op.matrix_cycles == closed_form(dataflow, m, n, k)


@settings(max_examples=15)
@given(
    DATAFLOWS,
    st.integers(5, 40),
    st.integers(1, 5),
    st.integers(1, 40),
    st.integers(1, 40),
    st.integers(1, 4),
)
def test_convolutions_round_their_output_up(folder, dataflow, size, window, channels, filters, stride):
    sizes = f"{size},9,{window},2,{channels},{filters},{stride},"
    dense, depthwise = layers(folder, f"{CONV}conv,{sizes}\nconv_DP,{sizes}", CONFIG.replace("ws", dataflow))
    positions = (ceil((size - window) / stride) + 1) * (ceil(7 / stride) + 1)
    assert dense.matrix_cycles == closed_form(dataflow, positions, filters, 2 * window * channels)
    assert depthwise.matrix_cycles == channels * closed_form(dataflow, positions, filters, 2 * window)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + GEMM.replace("\n", "\r\n").rstrip(),
        GEMM.replace(",", ";"),
        GEMM.replace(",", "\t"),
        GEMM.replace(",", ",\xa0").replace("M,\xa0N", "m, n"),
        GEMM.replace(",\n", "\n"),
        GEMM.replace(",\n", ",#dw\n"),
        GEMM.replace("27,", "27, 1:1,"),
        GEMM.partition("\n")[2],
        "My network, 2027\n\n,,,,\n" + GEMM.replace("second", "Part two,,,\n\tsecond"),
    ],
)
def test_topologies_as_people_save_them(folder, saved):
    assert layers(folder, saved) == layers(folder, GEMM)


@pytest.mark.parametrize(
    ("topology", "message"),
    [
        ("", "has no layers"),
        (GEMM + "Total,23,107,107", ":4: .* row of totals"),
        (GEMM.replace("27,", "27,2:4,"), ":2: sparsity 2:4 is not modelled"),
        (GEMM.replace("96", "N"), ":3: expected a positive whole number for N, found 'N'"),
        (GEMM.replace("22,11,27", "a,b,c"), ":2: expected a positive whole number for M"),
        (GEMM.replace("96,", ""), ":3: expected a positive whole number for K"),
        (GEMM.replace("1,96,80,", "1;96;80").replace("second,", "second;"), ":3: expected a positive"),
        (GEMM.replace("27,", "27,2,"), ":2: expected only name, M, N, K"),
        (GEMM.replace("M,N,K", "M,K,N"), "'k' in column 3"),
        (GEMM.replace("K,", "K,Batch").replace("27,", "27,8"), "no batch size"),
        (CONV + "conv,8,8,3,", ":2: .* for filter width"),
        (CONV + "conv,2,2,7,7,1,1,1,", ":2: .*window is larger"),
        (GEMM.replace("22,11", "999999999,999999999"), ":2: .*past the limit"),
    ],
)
def test_bad_topologies_are_refused_with_the_cause(folder, topology, message):
    with pytest.raises(NpusimError, match=message):
        layers(folder, topology)


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from([*',;\t\n"#: 0x-', "7", "12", "1.5", "DP", "K", "\0", GEMM, CONV]), max_size=30)
)
def test_any_text_loads_or_is_refused(folder, pieces):
    (folder / "fuzz.csv").write_text("".join(pieces))
    try:
        assert npusim.load(folder / "fuzz.csv").ops
    except NpusimError as error:
        assert "fuzz.csv" in str(error)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (CONFIG.replace("ws", "rs"), "Dataflow is 'rs'; expected ws or os or is"),
        (CONFIG.replace("ArrayHeight", "Height"), "lacks ArrayHeight"),
        (CONFIG.replace("4", "four"), "ArrayHeight is 'four'"),
        (CONFIG + "[sparsity]\nSparsitySupport: True", "sparsity is not modelled"),
        (CONFIG + "[run_presets]\nInterfaceBandwidth: USER", "lacks IfmapSramSzkB"),
        ("ArrayHeight: 4", "not a SCALE-Sim config"),
    ],
)
def test_bad_configs_are_refused_with_the_cause(folder, config, message):
    with pytest.raises(NpusimError, match=message):
        layers(folder, GEMM, config)


def test_user_mode_bounds_memory_and_bandwidth(folder, cli):
    memories = "IfmapSramSzkB: 1\nFilterSramSzkB: 2\nOfmapSramSzkB: 4\nBandwidth: 1,10\n"
    _, op = layers(folder, GEMM, f"{CONFIG}{memories}[run_presets]\nInterfaceBandwidth: USER\n")
    assert op.cycles >= op.dram_bytes >= 80 + 96 * 80 + 96
    assert load_target(folder / "array.cfg").scratchpad.bytes == 7 * 1024
    printed = cli("estimate", folder / "net.csv", "--target", folder / "array.cfg", "--json").out
    assert json.loads(printed)["ops"][1]["cycles"] == op.cycles
