"""Prints the assembly of the kernels named on the command line, for the CPU that Numba is told of."""

import sys

from numba.core import codegen

from npusim.kernels.codegen import cache, jit
from npusim.kernels.matrix import matmul_float, matmul_integer, matmul_staged, segments  # noqa: F401

if __name__ == "__main__":
    serialise = codegen.CPUCodeLibrary.serialize_using_object_code

    def print_and_serialise(library):
        print(library.get_asm_str(), end="\f")
        return serialise(library)

    codegen.CPUCodeLibrary.serialize_using_object_code = print_and_serialise
    cache.read, cache.write = lambda key: None, lambda key, code: None
    kernels = {kernel.name: kernel for kernel in jit.all_kernels()}
    for name in sys.argv[1:]:
        kernels[name].object_code()
