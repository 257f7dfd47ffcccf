"""A program written from docs/ir.md alone. This file does not import npusim."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

M, K, N, GROUP, GROUPS = 3, 70, 5, 32, 3
X, Y = f"tensor<{M}x{K}xf32>", f"tensor<{M}x{N}xf32>"
W = f'tensor<{N}x{K}xui4, {{group = {GROUP}, scale = f16, zero = "point"}}>'
PROGRAM = f"""
"builtin.module"() ({{
  "func.func"() <{{sym_name = "main", function_type = ({X}) -> {Y}}}> ({{
  ^bb0(%x: {X}):
    %w = "npusim.constant"() {{weights = "w"}} : () -> {W}
    %y = "npusim.matmul"(%x, %w) {{transpose_b = true}} : ({X}, {W}) -> {Y} loc("linear")
    "func.return"(%y) : ({Y}) -> ()
  }}) : () -> ()
}}) {{npusim.version = 1}} : () -> ()
"""


def nibbles(codes):
    codes = np.pad(codes, [(0, 0), (0, codes.shape[1] % 2)])
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).astype(np.uint8)


def test_an_int4_program_written_by_hand_runs(tmp_path):
    random = np.random.default_rng(0)
    codes, zeros = random.integers(0, 16, (N, K)), random.integers(0, 16, (N, GROUPS))
    scales, x = (
        random.uniform(0.1, 1, (N, GROUPS)).astype(np.float16),
        random.standard_normal((M, K), np.float32),
    )
    (tmp_path / "p.mlir").write_text(PROGRAM)
    save_file(
        {"w.codes": nibbles(codes), "w.scales": scales, "w.zeros": nibbles(zeros)}, tmp_path / "p.safetensors"
    )
    np.save(tmp_path / "x.npy", x)

    options = [
        "--passes",
        "none",
        "--input",
        f"x={tmp_path / 'x.npy'}",
        "--output",
        tmp_path / "y.npz",
        "--json",
    ]
    command = [sys.executable, "-m", "npusim", "run", tmp_path / "p.mlir", *options]
    report = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))

    group = np.arange(K) // GROUP
    weights = (codes - zeros[:, group]) * scales[:, group].astype(float)
    np.testing.assert_allclose(np.load(tmp_path / "y.npz")["y"], x @ weights.T, atol=1e-4)
    assert [(op["name"], op["macs"]) for op in report["ops"]] == [("linear", M * K * N)]
    assert report["weight_bytes"] == N * (K // 2 + 2 * GROUPS + 2)
