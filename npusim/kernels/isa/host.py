"""The CPU that kernels are compiled for, as Numba sees it but without importing Numba."""

import os
from functools import cache

import llvmlite.binding as llvm


@cache
def cpu_name() -> str:
    return os.environ.get("NUMBA_CPU_NAME") or str(llvm.get_host_cpu_name())


@cache
def features() -> frozenset[str]:
    """The instruction set extensions that kernels may use, by LLVM's names."""
    flags = os.environ.get("NUMBA_CPU_FEATURES", "" if cpu_name().lower() == "generic" else None)
    if flags is None:
        try:
            flags = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot read them on every system.
            flags = ""
    return frozenset(flag[1:] for flag in flags.split(",") if flag.startswith("+"))


@cache
def triple() -> str:
    return str(llvm.get_process_triple())


def cores() -> int:
    """How many cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
