import pytest

from npusim.timing import OpReport, Report


def _op(name, cycles=100, **fields):
    defaults = {"op": "matmul", "sources": [name], "bound": "matrix", "macs": 4096, "dram_bytes": 512}
    engines = {"matrix_cycles": cycles, "vector_cycles": 0, "dma_cycles": cycles // 2, "weight_bytes": 256}
    return OpReport(name=name, cycles=cycles, **defaults | engines | fields)


def _report(ops, **fields):
    cycles = sum(op.cycles for op in ops)
    defaults = {"target": "chip", "weight_bytes": 2048, "peak_bytes": {"scratchpad": 4096}, "clock_hz": 1e9}
    return Report(cycles=cycles, seconds=cycles / 1e9, ops=ops, **defaults | fields)


@pytest.fixture
def op():
    """Makes the cost of an op from its name, its cycles and any other fields."""
    return _op


@pytest.fixture
def report():
    """Makes a report from its ops and any other fields."""
    return _report
