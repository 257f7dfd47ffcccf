"""The CPU that kernels are compiled for, which Numba's environment variables may lower."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm


@cache
def _without_avx() -> bool:
    return os.environ.get("NUMBA_ENABLE_AVX", "").strip() == "0"


@cache
def cpu_name() -> str:
    return "generic" if _without_avx() else os.environ.get("NUMBA_CPU_NAME") or str(llvm.get_host_cpu_name())


@cache
def feature_flags() -> str:
    """The instruction set extensions that kernels may and may not use, as LLVM lists them."""
    if _without_avx():
        return ""
    flags = os.environ.get(
        "NUMBA_CPU_FEATURES", "" if os.environ.get("NUMBA_CPU_NAME") == "generic" else None
    )
    if flags is not None:
        return flags
    found = ["+dotprod"] if _has_arm_dot_products() else []
    with suppress(RuntimeError):  # LLVM cannot read them on every system.
        found += filter(None, [llvm.get_host_cpu_features().flatten()])
    return ",".join(found)


def _has_arm_dot_products() -> bool:
    """LLVM does not report these everywhere. All of Apple's chips have them."""
    if not triple().startswith(("aarch64", "arm64")):
        return False
    with suppress(OSError):
        return "asimddp" in Path("/proc/cpuinfo").read_text().split()
    return "apple" in triple()


def features() -> set[str]:
    return {flag[1:] for flag in feature_flags().split(",") if flag.startswith("+")}


@cache
def triple() -> str:
    return str(llvm.get_process_triple())


def cores() -> int:
    """How many cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
