"""Input file formats, and ONNX external weight data."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import engine
from engine.examples import EXAMPLES
from tests.support.models import ORIGIN, generate_normal, parse_model, run_onnxruntime, save_model

TWO_INPUT_MODEL = "g (float[n,3] x, int64[n,3] k) => (float[n,3] y) { f = Cast<to=1>(k) y = Sub(x, f) }"
X = generate_normal(2, 3)
K = np.arange(6).reshape(2, 3)


@pytest.fixture
def run_with_inputs(stagescope, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.save("K.npy", K.astype(np.int32))
    np.save("first.npy", X)
    np.savez("k.npz", k=K)
    np.save("wide.npy", generate_normal(2, 4))
    X.tofile("a.bin")
    K.tofile("b.BIN")
    X.ravel()[:5].tofile("short.bin")
    (tmp_path / "set").mkdir()
    for path, value, name in [
        ("set/input_0.pb", X, ""), ("set/input_1.pb", K, ""), ("set/output_0.pb", X, "y"), ("t.pb", K, "k"),
    ]:  # fmt: skip
        onnx.save_tensor(onnx.numpy_helper.from_array(value, name), path)
    for name in ("cut.npy", "cut.pb", "cut.npz", "cut.png", "x.csv"):
        (tmp_path / name).write_bytes((tmp_path / "x.npy").read_bytes()[:30])

    def run_model(text, *files, options=()):
        inputs = [argument for file in files for argument in ("--inputs", file)]
        save_model(parse_model(text), "m.onnx")
        result = stagescope("run", "m.onnx", *inputs, "--outputs=y.npz", "--precision_mode_v2=origin", *options)
        result.y = np.load("y.npz")["y"] if result.status == 0 else None
        return result

    return run_model


@pytest.mark.parametrize(
    "files", ["K.npy x.npy", "k=b.BIN x=a.bin", "a.bin b.BIN", "t.pb first.npy", "set", "k.npz a.bin", "k=k.npz x.npy"]
)
def test_input_file_formats_are_equivalent(run_with_inputs, files):
    result = run_with_inputs(TWO_INPUT_MODEL, *files.split())
    np.testing.assert_array_equal(result.y, run_onnxruntime(parse_model(TWO_INPUT_MODEL), {"x": X, "k": K})["y"])
    assert ("matched to inputs by their order" in result.out) == (files in ("a.bin b.BIN", "set"))


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ("x.npy", "No file gives the model's remaining inputs: k (int64 [?,3])"),
        ("first.npy", "Give each as NAME=FILE"),
        ("z=x.npy t.pb", "is for z, but the model's inputs are x (float32 [?,3]) and k (int64 [?,3])"),
        ("set/output_0.pb t.pb", "is for y"),
        ("x.npy t.pb k.npz", "Input k is given twice"),
        ("wide.npy t.pb", "Input x is [2,4], but the model was compiled for [2,3]"),
        ("x=K.npy t.pb", "Input x is int32, but the model takes float32"),
        ("x.npy k=x.npy", "Input k is float32, but the model takes int64"),
        ("short.bin t.pb", "has 20 bytes, but x (float32 [?,3]) needs a multiple of 12"),
        ("cut.npy t.pb", "cut.npy is not a complete .npy"),
        ("cut.pb t.pb", "cut.pb is not a complete ONNX TensorProto"),
        ("cut.npz", "cut.npz is not an .npz"),
        ("cut.png t.pb", "has no axis of 1, 3 or 4 channels"),
        ("x.csv t.pb", "x.csv is not an input file"),
        ("nothing.npy", "There is no file nothing.npy"),
    ],
)
def test_invalid_input_is_rejected(run_with_inputs, files, expected_message):
    result = run_with_inputs(TWO_INPUT_MODEL, *files.split())
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert expected_message in result.err


PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


@pytest.mark.parametrize(
    ("declared", "options", "expected"),
    [
        ("float[n,3,h,w]", [], PIXELS.transpose(2, 0, 1)[None] / 255),
        ("uint8[1,6,8,3]", [], PIXELS[None]),
        ("float[6,8,3]", ["--image_mean=0.5", "--image_std", "1, 2, 4"], (PIXELS / 255 - 0.5) / [1, 2, 4]),
        ("float[1,1,6,8]", [], PIXELS[None, None] @ [0.299, 0.587, 0.114] / 255),
    ],
)
def test_image_is_converted_to_input_layout(run_with_inputs, declared, options, expected):
    Image.fromarray(PIXELS).convert("RGBA").save("photo.PNG")
    result = run_with_inputs(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}", "photo.PNG", options=options)
    np.testing.assert_allclose(result.y, expected, atol=0.003)


def test_photo_is_rotated_and_resized(run_with_inputs):
    exif = Image.Exif()
    pixels = np.repeat(np.uint8([[0] * 32 + [255] * 32]), 48, 0)
    exif[0x0112] = 6  # EXIF orientation: rotate 90 degrees clockwise
    Image.fromarray(pixels).save("photo.jpg", exif=exif)
    result = run_with_inputs("g (float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Identity(x) }", "photo.jpg")
    assert result.y[..., 0, :].max() < 0.05 and result.y[..., -1, :].min() > 0.95
    assert "resized from 48×64 to 8×8, scaled to 0 to 1" in result.out


def save_with_external_data(model, directory, threshold_bytes):
    onnx.save(model, directory / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=threshold_bytes)
    return directory / "m.onnx"


@pytest.mark.parametrize("name", ["residual_cnn", "transformer_block"])
def test_missing_weight_file_gives_same_kernels(stagescope, tmp_path, name):
    path = save_with_external_data(EXAMPLES[name].build(), tmp_path, 100)
    complete_report = stagescope("compile", path, "--json").json
    (tmp_path / "w.bin").unlink()
    weightless_report = stagescope("compile", path, "--json").json
    assert [task["node"] for task in weightless_report["tasks"]] == [task["node"] for task in complete_report["tasks"]]
    assert "The weights in w.bin are missing" in weightless_report["assumptions"][-1]
    result = stagescope("run", path)
    assert result.status == 2 and "w.bin, which is not in the model's directory" in result.err


def test_missing_shape_weight_error_names_node(tmp_path):
    path = save_with_external_data(
        parse_model("g (float[6] x) => (float[] y) { y = Reshape(x, s) }", s=[2, 3]), tmp_path, 0
    )
    (tmp_path / "w.bin").unlink()
    with pytest.raises(engine.StagescopeError, match=r"w\.bin.* y needs a value"):
        engine.compile(path)


def save_with_weight_location(location, path, shape=(2,), text="g (float[2] x) => (float[2] y) { y = Add(x, w) }"):
    model = parse_model(text)
    tensor = model.graph.initializer.add(name="w", data_type=1, dims=shape, data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=location)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("location", ["../other.bin", "sub/../../other.bin", "{outside}", "link.bin", "a\0b"])
def test_weights_outside_model_directory_are_rejected(tmp_path, location):
    directory = tmp_path / "model"
    directory.mkdir()
    outside_path = tmp_path / "other.bin"
    np.float32([1, 2]).tofile(outside_path)
    (directory / "link.bin").symlink_to(outside_path)
    with pytest.raises(engine.StagescopeError, match="outside the model's directory"):
        engine.compile(save_with_weight_location(location.format(outside=outside_path), directory / "m.onnx"), **ORIGIN)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs sparse files, and the peak memory of a process")
def test_model_over_2_gb_is_loaded_lazily(tmp_path):
    row_count = 600_000
    text = "g (int64[2] ids) => (float[2,1024] y) { y = Gather(w, ids) }"
    path = save_with_weight_location("w.bin", tmp_path / "m.onnx", (row_count, 1024), text)
    with (tmp_path / "w.bin").open("wb") as file:
        file.seek((row_count - 1) * 4096)
        file.write(np.arange(1024, dtype=np.float32).tobytes())
    code = f"""if True:
        import engine, re
        get_peak_mb = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024
        compilation = engine.compile({os.fspath(path)!r})
        print(get_peak_mb(), compilation.load().run({{"ids": [0, {row_count - 1}]}})["y"].sum(), get_peak_mb())"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    compiled_mb, total, run_mb = map(float, process.stdout.split())
    assert total == sum(range(1024))
    assert max(compiled_mb, run_mb) < 300
