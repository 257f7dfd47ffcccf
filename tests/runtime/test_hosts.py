"""Other processes: other instruction sets, and the kernel cache."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import npusim
from benchmarks.accuracy import worst_ulps
from npusim.kernels.elementwise.elementary import WORST_ULPS
from npusim.kernels.rows.indexing import gather

ROOT = Path(npusim.__file__).parent.parent

EVERY_FAMILY = """
import hashlib
import numpy as np
from npusim.ir import BF16, F16, F32, I8, Builder
from npusim.runtime import Executable

rng, b = np.random.default_rng(0), Builder()
x = b.input("x", (2, 37, 9, 77))
place = dict(window=(2, 3), strides=(1, 2), pads=(1, 0, 0, 1), dilations=(1, 1))
results = [b.op(kind, x) for kind in ("exp", "log", "erf", "tanh", "sin", "round", "softmax", "layer_norm")]
results += [b.pow(x, x), b.pool(x, kind="sum", **place), b.transpose(x, perm=(0, 3, 2, 1))]
results += [b.cast(x, to=to) for to in (F16, BF16, I8)]
results += [b.reduce(x, kind=kind, axis=axis) for kind in ("sum", "max") for axis in (1, 3)]
executable = Executable(b.build({str(index): b.convert(y, F32) for index, y in enumerate(results)}))
anything = rng.integers(0, 1 << 32, x.shape, np.uint32).view(np.float32)
for data in (rng.standard_normal(x.shape, np.float32) * 5, anything):
    for output in executable.run({"x": data}).values():
        print(hashlib.sha256(np.where(np.isnan(output), np.float32("nan"), output).tobytes()).hexdigest())
"""

ONE_KERNEL = """
import sys
import numpy as np
from npusim.kernels.rows.indexing import gather

table, out, index = np.array([5, 6, 7]), np.zeros(1, np.int64), np.array([2])
axes, starts = np.array([1, 0, 0, 0]), np.array([array.ctypes.data for array in (table, index, out)])
gather("i64").run(1, bounds=(3, 0, 0), rows=((1, axes.ctypes.data, starts.ctypes.data), (1, 1)), stride=8, run=8)
print(out[0], "compiled" if "numba" in sys.modules else "loaded")
"""

A_PRODUCT = """
import numpy as np
from npusim.ir import I8, Builder
from npusim.runtime import Executable

b, x = Builder(), np.arange(-128, 128, dtype=np.int8).reshape(8, 32)
graph = b.build({"y": b.matmul(b.input("x", x.shape, I8), b.constant(x.T))})
print(np.array_equal(Executable(graph).run({"x": x}, threads=1)["y"], x.astype(int) @ x.T))
"""


def start(script, root=ROOT, **variables):
    environment = (
        os.environ | {"PYTHONPATH": str(root)} | {name: str(value) for name, value in variables.items()}
    )
    return subprocess.Popen(
        [sys.executable, "-c", script], cwd=root, env=environment, stdout=subprocess.PIPE, text=True
    )


def printed(process):
    words = process.communicate(timeout=300)[0].split()
    assert process.returncode == 0
    return words


def test_every_instruction_set_gives_the_same_bits():
    hosts = [{}, {"NUMBA_CPU_NAME": "generic"}, {"NPUSIM_ISA": "vnni"}, {"NPUSIM_ISA": "avx2"}]
    native, *others = map(printed, [start(EVERY_FAMILY, **variables) for variables in hosts])
    assert len(set(native)) == 36
    assert others == [native] * 3


@pytest.mark.parametrize("kind", WORST_ULPS)
def test_elementary_functions_keep_their_stated_errors(kind):
    assert 0.4 < worst_ulps(kind, step=65521) <= WORST_ULPS[kind]


def test_processes_fill_one_cache_at_once_and_mend_a_damaged_file(tmp_path):
    racing = [start(ONE_KERNEL, NUMBA_CACHE_DIR=tmp_path) for _ in range(2)]
    assert [printed(process)[0] for process in racing] == ["7", "7"]
    assert printed(start(ONE_KERNEL, NUMBA_CACHE_DIR=tmp_path)) == ["7", "loaded"]
    (stored,) = (tmp_path / "npusim").iterdir()
    stored.write_bytes(stored.read_bytes()[:200])
    assert printed(start(ONE_KERNEL, NUMBA_CACHE_DIR=tmp_path)) == ["7", "compiled"]


def test_kernels_run_with_nowhere_to_cache_them(tmp_path):
    (blocked := tmp_path / "file").touch()
    assert printed(start(ONE_KERNEL, NUMBA_CACHE_DIR=blocked)) == ["7", "compiled"]


def test_a_key_follows_just_the_sources_that_its_kernel_imports(tmp_path):
    kernels = shutil.copytree(ROOT / "npusim", tmp_path / "npusim") / "kernels"

    def key_after_editing(name):
        with (kernels / name).open("a") as file:
            file.write("# An edit.\n")
        return printed(
            start("from npusim.kernels.rows.indexing import gather; print(gather('i64').key)", tmp_path)
        )

    assert key_after_editing("rows/sorting.py") == [gather("i64").key]
    assert key_after_editing("elementwise/elementary.py") != [gather("i64").key]


def test_warm_refuses_a_cache_that_it_cannot_write(tmp_path, monkeypatch, cli):
    (blocked := tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(blocked))
    result = cli("warm")
    assert result.code == 2
    assert "set NUMBA_CACHE_DIR to a writable folder" in result.err


@pytest.mark.parametrize("setting", ["NUMBA_DISABLE_JIT=1", "NUMBA_ENABLE_AVX=0"])
def test_numba_settings_for_other_code_leave_the_values_right(tmp_path, setting):
    name, value = setting.split("=")
    assert printed(start(A_PRODUCT, NUMBA_CACHE_DIR=tmp_path, **{name: value})) == ["True"]


def test_a_setting_that_numba_got_elsewhere_does_not_abort(tmp_path):
    script = "from numba.core import config; config.ENABLE_AVX = 0" + A_PRODUCT
    assert printed(start(script, NUMBA_CACHE_DIR=tmp_path)) == ["True"]


def test_the_compilers_whose_internals_we_use_are_bounded():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    bounded = {line.partition(">")[0] for line in declared if "<" in line}
    assert {"numba", "llvmlite"} <= bounded
