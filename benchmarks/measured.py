"""Public measurements of real chips, as rows for `npusim calibrate`. docs/accuracy.md credits each set."""

import csv
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from npusim.explore.calibration import Measurement, Work

_TRANSFERS = {"DRAM CMX": "load", "CMX DRAM": "store", "DRAM DRAM": "copy", "CMX CMX": "copy_on_chip"}
_ROCKCHIP_FORMATS = {"w8a8": ("int8", "int8"), "w4a16": ("int4", None), "w4a16_g128": ("int4:g128", None)}
# By a word of the name in the measurements. Other models there are of unknown shape.
_MODELS = {
    "Qwen2 0.5B": "qwen2-0.5b",
    "Qwen3 0.6B": "qwen3-0.6b",
    "TinyLLAMA 1.1B": "tinyllama-1.1b",
    "Qwen2.5 1.5B": "qwen2.5-1.5b",
    "Gemma2 2B": "gemma-2-2b",
    "Phi3 3.8B": "phi-3-mini-3.8b",
    "qwen8": "qwen3-8b",
    "llama8": "llama-3.1-8b",
    "tinyllama": "tinyllama-1.1b",
}
_SAMPLE = 150  # of each TPU v4 sweep, whose thousands of rows lie close together


class Row(NamedTuple):
    set: str
    measurement: Measurement


def _read(folder: Path, name: str) -> list[dict[str, str]]:
    with (folder / name).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def _shape(row: dict[str, str], *columns: str) -> str:
    return "x".join(row[column] for column in columns)


def tpu_v4(folder: Path) -> Iterator[Row]:
    def sample(name: str) -> list[dict[str, str]]:
        return random.Random(0).sample(_read(folder, name), _SAMPLE)

    def product(row: dict[str, str], held_out: bool | None = None) -> Measurement:
        work = Work("matmul", _shape(row, "m", "k", "n"))
        return Measurement(work, float(row["kernel_mean_us"]) * 1e-6, held_out=held_out)

    for index, row in enumerate(_read(folder, "tpuv4_gemm_unaligned.csv")):
        yield Row("TPU v4 GEMM, unaligned shapes", product(row, index % 3 != 1))
    for row in sample("tpuv4_gemm.csv"):
        yield Row("TPU v4 GEMM, regular sweeps", product(row))
    for row in sample("tpuv4_vector.csv"):
        seconds = float(row["derived_kernels_sum_mean_us"]) * 1e-6
        yield Row("TPU v4 vector ops and norms", Measurement(Work(row["op"], row["shape"]), seconds))


def tpu_v3(folder: Path) -> Iterator[Row]:
    """The fit sees only the norms and softmaxes, which no rival covers."""
    for row in _read(folder, "tpuv3_ops.csv"):
        work = Work({"gemm": "matmul", "layernorm": "layer_norm"}.get(row["op"], row["op"]), row["shape"])
        if work.op == "conv":
            batch, height, width, channels, filters, kernel, stride, pad = map(int, work.shape.split("x"))
            work = Work(
                "conv", f"{batch}x{channels}x{height}x{width}", "f16", filters, str(kernel), stride, pad
            )
        covered = bool(row["maestro_cycles_simulated"])
        name = "TPU v3, the rows that rivals cover" if covered else "TPU v3 norms and softmax"
        yield Row(name, Measurement(work, float(row["cycles"]), True, covered))


def _conv(op: str, dtype: str, channels: str, filters: str, out: str, kernel: str, stride: int) -> Work:
    """An unpadded convolution of one image, with an output of the given size."""
    sides = [(int(size) - 1) * stride + int(taps) for size, taps in zip(out.split("x"), kernel.split("x"))]
    return Work(op, f"1x{channels}x{sides[0]}x{sides[1]}", dtype, int(filters), kernel, stride)


def gemmini(folder: Path) -> Iterator[Row]:
    for row in _read(folder, "gemmini_firesim.csv"):
        if row["kind"] == "matmul":
            work = Work("matmul", _shape(row, "derived_gemm_m", "derived_gemm_k", "derived_gemm_n"), "i8")
        else:
            window = _shape(row, "out_h", "out_w"), _shape(row, "kernel_h", "kernel_w"), int(row["stride"])
            work = _conv("conv", "i8", row["in_channels"], row["out_channels"], *window)
        yield Row("Gemmini, default tiling", Measurement(work, float(row["default_tiling_cycles"]), True))


def intel(folder: Path, device: str) -> Iterator[Row]:
    for row in _read(folder, "intel_npu_dpu_conv.csv"):
        if row["device"] == device and row["output_write_tiles"] == "1":
            window = _shape(row, "out_h", "out_w"), _shape(row, "kernel_h", "kernel_w"), int(row["stride_h"])
            dtype = "f16" if row["in_dtype"] == "float16" else "i8"
            work = _conv("array", dtype, row["in_c"], row["out_c"], *window)
            yield Row(
                "Intel MAC-array tasks that write one tile", Measurement(work, float(row["dpu_cycles"]), True)
            )
    for row in _read(folder, "intel_npu_dma.csv"):
        if row["device"] == device:
            work = Work(_TRANSFERS[f"{row['src']} {row['dst']}"], row["bytes"])
            yield Row("Intel DMA", Measurement(work, float(row["cycles"]) / float(row["clock_mhz"]) * 1e-6))


def _request(vendor: str, first: float, each: float, **request: str | int | None) -> Iterator[Row]:
    yield Row(f"{vendor} LLMs, first token", Measurement(Work("prefill", **request), first))
    yield Row(f"{vendor} LLMs, decode", Measurement(Work("decode", **request), each))


def intel_llms(folder: Path) -> Iterator[Row]:
    """Without the calls that warm up, and those at which the laptop ran out of memory."""
    for row in _read(folder, "intel_npu3720_llm.csv"):
        if row["first_call_in_process"] == "0" and int(row["prompt_tokens"]) < 10_000:
            yield from _request(
                "Intel",
                float(row["ttft_s"]),
                float(row["time_per_token_ms"]) * 1e-3,
                model=_MODELS[row["run_label"].partition("-")[0]],
                weights="int4",
                prompt_tokens=int(row["prompt_tokens"]),
                new_tokens=int(row["output_tokens"]),
            )


def rockchip(folder: Path, chip: str) -> Iterator[Row]:
    for row in _read(folder, "rockchip_llm.csv"):
        if row["chip"] == chip and (model := _MODELS.get(f"{row['model']} {row['size']}")):
            weights, activations = _ROCKCHIP_FORMATS[row["quant"]]
            yield from _request(
                "Rockchip",
                float(row["ttft_ms"]) * 1e-3,
                1 / float(row["decode_tokens_per_s"]),
                model=model,
                weights=weights,
                activations=activations,
                prompt_tokens=int(row["prompt_tokens"]),
                new_tokens=int(row["new_tokens"]),
            )


def measured(folder: Path) -> dict[str, list[Row]]:
    """By target."""
    rows = {
        "tpu-v4": tpu_v4(folder),
        "tpu-v3": tpu_v3(folder),
        "gemmini": gemmini(folder),
        "intel-npu3720": [*intel(folder, "npu3720"), *intel_llms(folder)],
        "intel-npu4": intel(folder, "npu4"),
        "rk3588": rockchip(folder, "RK3588"),
        "rk3576": rockchip(folder, "RK3576"),
    }
    return {name: list(found) for name, found in rows.items()}
