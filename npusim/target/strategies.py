"""Hypothesis strategies for targets. Importing this needs Hypothesis."""

from hypothesis import strategies as st

from npusim.target.files import load_target
from npusim.target.spec import Target


def targets(least_scratchpad: int = 4096, most_scratchpad: int = 65536) -> st.SearchStrategy[Target]:
    """Small machines with `generic`'s arithmetic, on which even small tensors are cut into tiles."""
    sizes = st.integers(least_scratchpad, most_scratchpad)
    latencies = st.sampled_from([0, 7, 150])
    engines = st.sampled_from(["matrix", "vector"])
    keys = {
        "cores": st.sampled_from([1, 2, 3, 4]),
        "launch_cycles": latencies,
        "scratchpad.bytes": sizes,
        "scratchpad.resident_share": st.sampled_from([0.5, 0.0, 0.8]),
        "scratchpad.bytes_per_cycle": st.sampled_from([16, 256]),
        "accumulator.bytes": st.just(0) | sizes,
        "dram.bytes_per_second": st.sampled_from([1e9, 7e9, 64e9]),
        "dma.channels": st.integers(1, 3),
        "dma.load_latency_cycles": latencies,
        "dma.store_latency_cycles": latencies,
        "dma.burst_bytes": st.sampled_from([1, 32]),
        "dma.run_cycles": st.sampled_from([0, 0.5]),
        "dma.prefetch": st.sampled_from([True, False]),
        "matrix.rows": st.sampled_from([4, 6, 16]),
        "matrix.columns": st.sampled_from([4, 10, 16]),
        "matrix.arrays": st.integers(1, 2),
        "matrix.dataflow": st.sampled_from(["weight", "output", "input"]),
        "matrix.overlap": st.sampled_from(["all", "load", "none"]),
        "matrix.issue_cycles": st.sampled_from([0, 16]),
        "matrix.packs_taps": st.booleans(),
        "matrix.position_block": st.sampled_from([[1, 1], [4, 4], [1, 8]]),
        "matrix.overlaps_vector": st.booleans(),
        "vector.bytes_per_cycle": st.sampled_from([8, 64]),
        "weights.unpack_engine": engines,
        "weights.scale_engine": engines,
        "scratchpad.direct": st.booleans(),
        "shared.bytes": st.just(0) | sizes,
        "shared.bytes_per_cycle": st.sampled_from([32, 512]),
        "dma.multicast": st.booleans(),
        "policy.prefetch_ops": st.sampled_from([1, 4]),
        "policy.overlap_ops": st.booleans(),
        "policy.concat_in_place": st.booleans(),
        "policy.stripes": st.booleans(),
        "policy.prefetch_input": st.booleans(),
        "policy.conv_positions": st.sampled_from([0, 64]),
    }
    generic = load_target("generic")
    output = {
        "output.elements_per_cycle": st.sampled_from([4, 64]),
        "output.lookups_per_cycle": st.sampled_from([2, 64]),
        "output.residual": st.booleans(),
        "output.pooling": st.booleans(),
    }
    flash = {"flash.bytes_per_second": st.sampled_from([5e8, 8e9]), "flash.latency_cycles": latencies}
    tables = st.tuples(
        st.fixed_dictionaries(keys), *(st.just({}) | st.fixed_dictionaries(x) for x in (output, flash))
    )
    return tables.map(
        lambda parts: load_target(generic, {key: x for part in parts for key, x in part.items()})
    )
