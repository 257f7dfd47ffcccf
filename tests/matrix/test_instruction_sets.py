"""Every instruction set gives the same bits, and those that this host may lack compile well."""

import os
import platform
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from npusim.kernels.isa import avx2, avx512, host, neon

AVX2 = "+avx2,+fma,+f16c"
VNNI = AVX2 + ",+avx512f,+avx512bw,+avx512vl,+avx512dq,+avx512vnni"


@cache
def output(module, *arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "NPUSIM_ISA"}
    command = [sys.executable, "-m", f"tests.matrix.{module}", *arguments]
    root = Path(__file__).parents[2]
    return subprocess.check_output(command, env=inherited | environment, cwd=root, text=True)


def long_if_emulated(isa):
    """Emulated tiles take up to a minute to compile, so they run with the long tests."""
    return pytest.param(isa.name, marks=() if isa.features <= host.features() else pytest.mark.models)


@pytest.mark.parametrize("isa", [long_if_emulated(isa) for isa in (avx512.VNNI, avx2.AVX2, neon.NEON)])
def test_each_isa_gives_the_bits_of_the_portable_one(isa):
    name, *digests = output("digests", NPUSIM_ISA=isa).splitlines()
    portable, *expected = output("digests", NUMBA_CPU_NAME="generic").splitlines()
    assert (name, portable) == (isa, "portable")
    assert digests == expected != []


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="LLVM is built for the host alone")
@pytest.mark.parametrize(
    ("cpu", "features", "register", "tiles"),
    [
        (
            "znver5",
            VNNI,
            "zmm",
            {
                "quantised_matmul(4, none, 32, run)": ("vpdpbusd", 4 * 4 * 8),
                "quantised_matmul(4, point, 32, runs)": ("vpdpbusd", 4 * 4 * 8),
                "integer_matmul(True)": ("vpdpbusd", 6 * 4),
                "float_matmul(f32, f32)": ("vfmadd231ps", 6 * 4 * 4),
                "weight_only_matmul(4, none, f32)": ("vperm(?:d|ps)", 4 * 8),
            },
        ),
        (
            "haswell",
            AVX2,
            "ymm",
            {
                "quantised_matmul(4, none, 32, run)": ("vpmaddubsw", 4 * 2 * 8),
                "segmented_matmul()": ("vpmaddubsw", 6 * 2),
                "float_matmul(f32, f32)": ("vfmadd231ps", 6 * 2 * 4),
            },
        ),
    ],
    ids=["vnni", "avx2"],
)
def test_the_tallest_tile_is_one_block_of_products_without_spills(cpu, features, register, tiles):
    listings = output("assembly", *tiles, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features).split("\f")
    for listing, (instruction, count) in zip(listings[:-1], tiles.values(), strict=True):
        products = re.compile(rf"\t{instruction}\t.*%{register}\d+$", re.MULTILINE)
        blocks = re.split(r"\n\.LBB\w+:|\tj[a-z]+\t", listing)
        tile = max(blocks, key=lambda block: len(products.findall(block)))
        assert len(products.findall(tile)) == count
        assert not re.search(r"%[xyz]mm\d+, -?\d*\(%rsp\)", tile)
