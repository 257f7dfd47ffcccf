"""A file that npusim does not read is named for what it is."""

import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file

import npusim


def archive(path):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("data.pkl", b"")


@pytest.mark.parametrize(
    ("name", "write", "what"),
    [
        ("model.pt", archive, "a PyTorch file"),
        ("model.keras", archive, "a Keras model"),
        ("model.onnx", archive, "an archive"),
        ("weights", lambda path: save_file({"w": np.zeros(2)}, path), "a safetensors file"),
        ("x.npy", lambda path: np.save(path, np.zeros(2)), "NumPy data"),
        ("model.bin", lambda path: path.write_bytes(b"\x1c\0\0\0ET12" + bytes(40)), "an ExecuTorch program"),
        ("model.onnx", lambda path: path.write_text("\n<!DOCTYPE html><html>"), "a web page"),
        ("model.mlmodel", lambda path: path.write_bytes(b"\x08\x04\x12\x20"), "a Core ML model"),
    ],
)
def test_another_format_is_named(tmp_path, name, write, what):
    write(tmp_path / name)
    with pytest.raises(
        npusim.NpusimError, match=f"{name}: it is {what}, which npusim does not read"
    ) as refusal:
        npusim.load(tmp_path / name)
    assert "again" not in str(refusal.value)


def test_a_missing_file_is_not_taken_for_a_checkpoint_to_download():
    with pytest.raises(npusim.NpusimError, match="there is no such file"):
        npusim.load("models/missing.pte")
