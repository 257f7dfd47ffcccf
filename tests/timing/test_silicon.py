"""Area and power, against NVIDIA's figures for NVDLA (nvdla/doc, primer.rst) and Google's for TPU v4i
(Jouppi et al., ISCA 2021)."""

import numpy as np
import pytest

import npusim
from npusim.target import load_target, shipped_targets
from npusim.timing import silicon
from npusim.timing.silicon import area, energies

# MACs, KiB of buffer, and mm2 at 28 and at 16 nm.
NVDLA = np.array([
    (2048, 512, 5.5, 3.3), (1024, 256, 3.0, 1.8), (512, 256, 2.3, 1.4), (256, 256, 1.7, 1.0),
    (128, 256, 1.4, 0.84), (64, 128, 0.91, 0.55), (32, 128, 0.85, 0.51),
])  # fmt: skip


def fitted(rows):
    terms = np.c_[np.ones(len(rows)), rows[:, 0], rows[:, 1] / 1024]
    return np.linalg.lstsq(terms / rows[:, 2:3], np.ones(len(rows)))[0]


def nvdla(tmp_path, macs, kib, node):
    (path := tmp_path / "nvdla.toml").write_text(f"""
        format = 2
        clock_hz = 1e9
        cores = 1
        scratchpad.bytes = {kib:.0f}_000
        dram.bytes_per_second = 10e9
        matrix = {{ rows = 8, columns = {macs / 8:.0f}, rate.i8 = 1 }}
        vector.bytes_per_cycle = 1
        types.native = ["i8"]
        silicon = {{ node_nm = {node}, dram = "soc" }}
    """)
    return load_target(path, {"scratchpad.bytes": int(kib) << 10})


def test_the_constants_are_the_fit():
    assert pytest.approx(fitted(NVDLA), rel=0.01) == (silicon.CORE_MM2, silicon.MAC_MM2, silicon.SRAM_MM2)


@pytest.mark.parametrize("left_out", range(len(NVDLA)))
def test_each_nvdla_is_predicted_by_the_others(left_out, tmp_path, monkeypatch):
    for name, value in zip(("CORE_MM2", "MAC_MM2", "SRAM_MM2"), fitted(np.delete(NVDLA, left_out, axis=0))):
        monkeypatch.setattr(silicon, name, value)
    macs, kib, *published = NVDLA[left_out]
    ours = [sum(area(nvdla(tmp_path, macs, kib, node)).values()) for node in (28, 16)]
    assert ours == pytest.approx(published, rel=0.15)


def test_tpu_v4i_is_within_its_bounds():
    one_core = {"cores": 1, "dram.bytes_per_second": 614e9, "shared.bytes": 128 << 20}
    parts = area(load_target("tpu-v4", one_core))
    total = sum(parts.values())
    assert 300 < total < 400
    assert parts["matrix"] / total == pytest.approx(0.11, abs=0.03)
    assert parts["sram"] * 128 / 144 / total == pytest.approx(0.28, abs=0.05)
    b = npusim.Builder()
    graph = b.build({"y": b.matmul(*(b.input(name, (4096, 4096), "bf16") for name in "xw"))})
    assert 55 < npusim.compile(graph, "tpu-v4", set=one_core).estimate().watts < 175


def test_a_faster_clock_and_a_larger_memory_cost_energy():
    usual, fast, large = (
        energies(load_target("generic", keys))
        for keys in ({}, {"clock_hz": 2e9}, {"scratchpad.bytes": 32 << 20})
    )
    assert usual.mac["i8"] == pytest.approx(2 * (0.07 + 0.03))
    assert (
        fast.mac["i8"] == pytest.approx(1.4**2 * usual.mac["i8"])
        and fast.memory["dram"] == usual.memory["dram"]
    )
    assert (
        large.memory["scratchpad"] > 1.4 * usual.memory["scratchpad"]
        and large.leakage_watts > 3 * usual.leakage_watts
    )


def test_a_target_may_state_its_own_figures():
    target = load_target("generic", {"energy.dram_pj": 0, "silicon.sram_mm2_per_mib": 2})
    assert area(target)["sram"] == 8 and energies(target).memory["dram"] == 0 < energies(target).vector


@pytest.mark.parametrize("name", shipped_targets())
def test_every_shipped_target_has_figures_that_add_up(name):
    b = npusim.Builder()
    report = npusim.compile(b.build({"y": b.max(b.input("x", (64, 64), "i8"), 0)}), name).estimate()
    assert report.area_mm2 == sum(report.area_by_component.values()) > 0
    assert (
        report.watts * report.seconds == pytest.approx(sum(op.joules for op in report.ops))
        and report.watts > 0
    )
