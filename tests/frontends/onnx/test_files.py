"""Models as files: lazy weights, external data, and files that are damaged."""

import contextlib
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npusim
from npusim import NpusimError
from tests.frontends.onnx.models import assert_close, codes, normal, parsed, run

X, W, BIAS = normal(2, 400), normal(400, 300), normal(300)


def linear():
    return parsed("g (float[2, 400] x) => (y) { p = MatMul(x, w) y = Add(p, bias) }", w=W, bias=BIAS)


def saved_apart(folder, location=None):
    """The path of a model with its weights in `weights.bin`, which it calls `location`."""
    folder.mkdir(exist_ok=True, parents=True)
    model = linear()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    for tensor in model.graph.initializer if location else ():
        tensor.external_data[0].value = location
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def assert_runs(path):
    assert_close(run(path, {"x": X}), [X @ W + BIAS])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("shape", [(120, 100), (121, 99)])
def test_any_part_of_a_tensor_can_be_read(tmp_path, dtype, shape):
    values = (codes(np.int8, *shape) // 16).astype(dtype)
    model = parsed("g () => (w) {}", w=values)
    model.graph.initializer[0].data_location = onnx.TensorProto.DEFAULT  # as after loading external data
    onnx.save(model, tmp_path / "model.onnx")
    for source in (model, tmp_path / "model.onnx"):
        recipe = npusim.load(source).outputs["w"].recipe
        for index in ((), (slice(7, 90, 3), slice(None, 2, -5))):
            assert recipe.array(*index).tobytes() == values[index].tobytes()


def test_weights_are_neither_copied_nor_read(tmp_path):
    large = onnx.numpy_helper.from_array(np.ones((2048, 2048), np.float32))
    model = parsed("g (float[1, 2048] x) => (y) { t = Transpose(w) y = MatMul(x, t) }")
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=large))
    onnx.save(model, tmp_path / "model.onnx")
    npusim.load(linear())  # so that imports are not counted
    tracemalloc.start()
    graph = npusim.load(tmp_path / "model.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    assert graph.constants[0].recipe.array(slice(1)).sum() == 2048

    with (tmp_path / "model.onnx").open("r+b") as file:
        file.truncate(100)
    with pytest.raises(NpusimError, match="has changed"):
        graph.constants[0].recipe.read()


def test_external_data(tmp_path):
    assert_runs(saved_apart(tmp_path))


def test_a_model_past_two_gigabytes(tmp_path):
    rows = 2**20 + 1
    model = parsed("g (int64[1] at) => (y) { y = Gather(table, at) }")
    table = model.graph.initializer.add(name="table", data_type=1, dims=[rows, 1024], data_location=1)
    table.external_data.add(key="location", value="table.bin")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "table.bin").open("wb") as file:
        file.seek((rows - 1) * 4096)  # leaves a hole, which takes no room
        file.write(normal(1024).tobytes())
    assert_close(run(tmp_path / "model.onnx", {"at": np.int64([-1])}), [normal(1024)[None]], 0)


def test_an_estimate_needs_no_weights(tmp_path):
    path = saved_apart(tmp_path)
    expected = npusim.compile(npusim.load(path), weights="int4:g32").estimate()
    (tmp_path / "weights.bin").unlink()
    program = npusim.compile(npusim.load(path), weights="int4:g32")
    assert program.estimate() == expected
    with pytest.raises(NpusimError, match=r"'weights\.bin' is missing"):
        program.run({"x": X})


def test_external_data_that_is_cut_short(tmp_path):
    path = saved_apart(tmp_path)
    (tmp_path / "weights.bin").write_bytes(b"\0" * 1000)
    with pytest.raises(NpusimError, match=r"initialisers 'w', 'bias'.*past the end of 'weights\.bin'"):
        npusim.load(path)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, way):
    elsewhere = saved_apart(tmp_path).with_name("weights.bin")
    location = {"parent": "../weights.bin", "absolute": str(elsewhere), "link": "link.bin"}[way]
    path = saved_apart(tmp_path / "inner", location)
    path.with_name("link.bin").symlink_to(elsewhere)
    with pytest.raises(NpusimError, match="outside the model's folder"):
        npusim.load(path)


@pytest.mark.parametrize("shared", [["weights.bin"], ["model.onnx"], ["model.onnx", "weights.bin"]])
def test_the_links_into_the_store_that_repositories_share_are_followed(tmp_path, shared):
    repository = tmp_path / "hub" / "models--org--name"
    saved_apart(repository / "blobs")
    (snapshot := repository / "snapshots" / "1234" / "onnx").mkdir(parents=True)
    for name, digest in (("model.onnx", "ab" * 32), ("weights.bin", "cd" * 32)):
        (snapshot / name).symlink_to(f"../../../blobs/{name}")
        if name in shared:
            (store := tmp_path / "hub" / "blobs" / digest[:2]).mkdir(parents=True)
            (repository / "blobs" / name).rename(store / digest)
            (repository / "blobs" / name).symlink_to(f"../../blobs/{digest[:2]}/{digest}")
    assert_runs(snapshot / "model.onnx")

    (snapshot / "weights.bin").unlink()
    (snapshot / "weights.bin").symlink_to(saved_apart(tmp_path / "blobs" / "we").with_name("weights.bin"))
    with pytest.raises(NpusimError, match="outside the model's folder"):
        npusim.load(snapshot / "model.onnx")


def test_the_links_of_a_model_cache_are_followed(tmp_path):
    saved_apart(tmp_path / "blobs")
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for name in ("model.onnx", "weights.bin"):
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    assert_runs(snapshot / "model.onnx")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "no graph"),
        (b"some text, not a model", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (linear().SerializeToString()[:-5000], "cut short"),
        (None, "no such file"),
    ],
    ids=["empty", "text", "pointer", "truncated", "missing"],
)
def test_a_file_that_is_no_model(tmp_path, contents, message):
    if contents is not None:
        (tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(NpusimError, match=f"model.onnx: .*{message}"):
        npusim.load(tmp_path / "model.onnx")


SMALL = parsed(
    """g (float[1, 2, 6, 6] x) => (float[1, 3] y) {
        c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w)
        p = local.Pool<size = [3, 3]>(c)
        shape = Constant<value = int64[2] {1, -1}>()
        r = Reshape(p, shape)
        y = Softmax<axis = 1>(r)
    }
    <domain: "local", opset_import: ["" : 21]>
    Pool<size>(x) => (y) { y = MaxPool<kernel_shape: ints = @size>(x) }""",
    w=np.ones((3, 2, 3, 3), np.float32),
).SerializeToString()


@settings(max_examples=300)
@given(st.dictionaries(st.integers(0, len(SMALL) - 1), st.integers(0, 255), min_size=1, max_size=2))
def test_a_damaged_file_is_refused_or_gives_a_valid_graph(tmp_path_factory, damage):
    path = tmp_path_factory.getbasetemp() / "damaged.onnx"
    path.write_bytes(bytes(damage.get(at, byte) for at, byte in enumerate(SMALL)))
    graph = None
    with contextlib.suppress(NpusimError):
        graph = npusim.load(path)
    if graph:
        npusim.ir.verify_graph(graph)
