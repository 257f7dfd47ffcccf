import numpy as np
import pytest

import npusim
from tests.passes.helpers import compiled, labels

pytestmark = pytest.mark.models


IDS = np.random.default_rng(0).integers(1000, 20000, (1, 128))
MASK = (np.arange(128) < 100).astype(np.int64)[None]
INPUTS = {"input_ids": IDS, "attention_mask": MASK, "token_type_ids": np.zeros_like(IDS)}


def pooled(hidden):
    mean = hidden[MASK == 1].astype(np.float64).mean(axis=0)
    return mean / np.linalg.norm(mean)


def embeddings(file):
    """The program for the Intel NPU, its pooled output, and ONNX Runtime's."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx")
    graph = npusim.load(path, shapes={"sequence_length": 128})
    program = compiled(graph, "intel-npu3720", no_host=True)
    kept, all_nodes = ({name for op in each.ops for name in op.sources} for each in (program.graph, graph))
    assert kept == all_nodes
    (ours,), (theirs,) = (
        program.run(INPUTS).outputs.values(),
        onnxruntime.InferenceSession(path).run(None, INPUTS),
    )
    return program, pooled(ours), pooled(theirs)


def test_minilm_lowers_to_nine_ops_a_layer_and_keeps_its_embedding():
    program, ours, theirs = embeddings("model")
    print(f"{len(labels(program))} compute ops, cosine {ours @ theirs:.6f}")
    # With two casts, three lookups, their norm, the mask, and the output's cast, which OpenVINO's runtime does.
    assert len(labels(program)) == 6 * 9 + 8
    assert ours @ theirs >= 0.999


def test_quantised_minilm_in_fp16_loses_about_as_much_as_in_onnx_runtime():
    # Any rounding moves the dynamic codes, so two runs of this model compare only by what each loses.
    exact = embeddings("model")[2]
    _, ours, theirs = embeddings("model_quantized")
    assert 1 - ours @ exact <= 1.25 * (1 - theirs @ exact)
