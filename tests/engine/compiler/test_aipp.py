"""AIPP, against the same preprocessing written plainly in numpy and then run in onnxruntime."""

import numpy as np
import pytest
from PIL import Image

import engine
from engine.analysis.verdict import run_with_verdict
from engine.errors import StagescopeError
from engine.examples import EXAMPLES
from tests.support.models import CHIPS, ORIGIN, compute_max_error, parse_model, run_onnxruntime, save_model
from tests.support.pretrained_models import load_pretrained

MEAN = (124, 116, 104)
SCALE = (0.0171, 0.0175, 0.0174)
TO_RGB = ((256, 0, 359), (256, -88, -183), (256, 454, 0))
NORMALIZATION = {f"{k}_chn_{i}": v for k, values in (("mean", MEAN), ("var_reci", SCALE)) for i, v in enumerate(values)}
NV12 = {
    "input_format": "YUV420SP_U8", "csc_switch": True, "input_bias_0": 0, "input_bias_1": 128, "input_bias_2": 128,
    **{f"matrix_r{r}c{c}": TO_RGB[r][c] for r in range(3) for c in range(3)}, **NORMALIZATION,
}  # fmt: skip


def format_aipp_block(**settings):
    lines = (f"{key}: {str(value).lower() if isinstance(value, bool) else value}" for key, value in settings.items())
    return "aipp_op {\n" + "\n".join(lines) + "\n}\n"


def write_config(directory, name="aipp.cfg", **settings):
    path = directory / name
    path.write_text(format_aipp_block(**{"aipp_mode": "static", **settings}))
    return path


def build_crop_settings(width, height, left, top):
    return {
        "src_image_size_w": width,
        "src_image_size_h": height,
        "crop": True,
        "load_start_pos_w": left,
        "load_start_pos_h": top,
    }


def generate_nv12_frame(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, width * height * 3 // 2, np.uint8)


def preprocess_reference(data, width, height, left, top, side):
    """Crop, convert and normalize the NV12 bytes in `data`, and return shape [1, 3, side, side]."""
    rows, columns = np.mgrid[top : top + side, left : left + side]
    chroma_offset = width * height + rows // 2 * width + columns // 2 * 2
    y = data[rows * width + columns].astype(float)
    u = data[chroma_offset] - 128.0
    v = data[chroma_offset + 1] - 128.0
    planes = [np.clip(np.floor((a * y + b * u + c * v) / 256), 0, 255) for a, b, c in TO_RGB]
    return np.float32([[(p - mean) * float(np.float16(k)) for p, mean, k in zip(planes, MEAN, SCALE, strict=True)]])


def build_neg_model(shape="1,3,8,8"):
    return parse_model(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Neg(x) }}")


def test_resnet50_matches_reference_on_yuv_frame(tmp_path, stagescope):
    path, feeds = load_pretrained("resnet50")
    (name,) = feeds
    data = generate_nv12_frame(320, 256)
    data.tofile(tmp_path / "frame.yuv")
    expected = run_onnxruntime(path, {name: preprocess_reference(data, 320, 256, 48, 16, 224)})
    config_path = write_config(tmp_path, **NV12, **build_crop_settings(320, 256, 48, 16))
    for mode, tolerance in (("must_keep_origin_dtype", 1e-3), ("force_fp16", 0.01)):
        arguments = "--insert_op_conf", config_path, "--inputs", tmp_path / "frame.yuv", "--outputs", tmp_path / "y.npz"
        assert stagescope("run", path, "--precision_mode", mode, *arguments).status == 0
        assert compute_max_error(dict(np.load(tmp_path / "y.npz")), expected) < tolerance


@pytest.mark.parametrize("chip", CHIPS)
def test_static_aipp_matches_reference_on_yuv_frame(chip, tmp_path, stagescope):
    data = generate_nv12_frame(96, 80)
    data.tofile(tmp_path / "frame.yuv")
    config_path = write_config(tmp_path, **NV12, **build_crop_settings(96, 80, 20, 6))
    arguments = "--inputs", tmp_path / "frame.yuv", "--outputs", tmp_path / "y.npz", "--aipp_steps", tmp_path / "steps"
    assert (
        stagescope("run", "residual_cnn", "--soc_version", chip, "--insert_op_conf", config_path, *arguments).status
        == 0
    )
    expected = run_onnxruntime(
        EXAMPLES["residual_cnn"].build(), {"image": preprocess_reference(data, 96, 80, 20, 6, 64)}
    )
    assert compute_max_error(dict(np.load(tmp_path / "y.npz")), expected) < 0.003
    sizes = {path.name.split(".")[2]: Image.open(path).size for path in sorted((tmp_path / "steps").iterdir())}
    assert sizes == {"source": (96, 80), "crop": (64, 64), "colour": (64, 64), "normalise": (64, 64)}


def test_aipp_output_uses_conv_input_format():
    graph = engine.compile("camera_cnn").graph
    (aipp,) = (node for node in graph if node.op == "Aipp")
    assert [node.members[0].op for node in graph if aipp.get_port() in node.inputs] == ["Conv"]
    assert aipp.outputs[0].storage_format == "NC1HWC0"


@pytest.mark.parametrize("seed", range(12))
def test_channel_swap_and_padding(seed, tmp_path):
    rng = np.random.default_rng(seed)
    input_format = rng.choice(["RGB888_U8", "XRGB8888_U8"])
    is_swapped = bool(seed % 2)
    (top, left) = rng.integers(0, 4, 2)
    channel_count = 3 if input_format == "RGB888_U8" else 4
    image = rng.integers(0, 256, (1, 8 - top, 8 - left, channel_count), np.uint8)
    settings = {
        "padding": True,
        "top_padding_size": top,
        "left_padding_size": left,
        "padding_value": 7,
        "min_chn_1": 2.5,
    }
    config_path = write_config(
        tmp_path,
        input_format=input_format,
        rbuv_swap_switch=is_swapped,
        ax_swap_switch=input_format != "RGB888_U8",
        **settings,
    )
    expected = np.full((1, 3, 8, 8), 7.0)
    for channel in range(3):
        source_channel = 2 - channel if is_swapped else channel
        minimum = 2.5 if channel == 1 else 0.0
        expected[0, channel, top:, left:] = image[0, ..., -3:][..., source_channel] - minimum
    np.testing.assert_equal(
        engine.compile(build_neg_model(), insert_op_conf=config_path).load().check({"x": image})["y"], -expected
    )


def test_dynamic_aipp_accepts_settings_per_run(tmp_path, stagescope):
    config_path = write_config(tmp_path, aipp_mode="dynamic", max_src_image_size=1000)
    compilation = engine.compile(build_neg_model(), insert_op_conf=config_path, **ORIGIN)
    model = compilation.load()
    for crop in ((16, 12, 2, 4), (20, 20, 10, 0)):
        data = generate_nv12_frame(*crop[:2])
        y = model.run(compilation.aipp_feeds(data, **NV12, **build_crop_settings(*crop)))["y"]
        np.testing.assert_allclose(y, -preprocess_reference(data, *crop, 8), rtol=1e-3)
    data.tofile(tmp_path / "a.yuv")
    input_arguments = (
        "--inputs",
        tmp_path / "a.yuv",
        "--inputs",
        write_config(tmp_path, "now.cfg", **NV12, **build_crop_settings(*crop)),
    )
    path = save_model(build_neg_model(), tmp_path / "m.onnx")
    assert (
        stagescope(
            "run", path, "--insert_op_conf", config_path, *input_arguments, "--outputs", tmp_path / "y.npz"
        ).status
        == 0
    )
    np.testing.assert_allclose(np.load(tmp_path / "y.npz")["y"], y, rtol=2e-3)
    assert not run_with_verdict(compilation).deviates
    with pytest.raises(StagescopeError, match="more than its max_src_image_size of 1,000"):
        compilation.aipp_feeds(generate_nv12_frame(40, 40), **NV12, **build_crop_settings(40, 40, 0, 0))


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_png_is_encoded_in_configured_format(mode, tmp_path, stagescope):
    Image.new("RGB", (30, 20), (200, 90, 30)).save(tmp_path / "a.png")
    settings_path = write_config(tmp_path, "now.cfg", **NV12)
    if mode == "static":
        config_arguments = [settings_path]
    else:
        config_arguments = [write_config(tmp_path, aipp_mode=mode, max_src_image_size=999), "--inputs", settings_path]
    arguments = "--inputs", tmp_path / "a.png", "--outputs", tmp_path / "y.npz", "--insert_op_conf", *config_arguments
    assert (
        "as full-range YUV420SP_U8, resized from 30×20 to 8×8"
        in stagescope("run", save_model(build_neg_model(), tmp_path / "m.onnx"), *arguments).out
    )
    np.testing.assert_allclose(-np.load(tmp_path / "y.npz")["y"][0, :, 3, 3] / SCALE + MEAN, (200, 90, 30), atol=3)


@pytest.mark.parametrize(
    "shapes", [{"dynamic_batch_size": "1,3", "input_shape": "x:-1,3,8,8"}, {"input_shape": "x:1~4,3,8,8"}, {}]
)
def test_aipp_supports_dynamic_batch_size(shapes, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)
    np.save(tmp_path / "x.npy", images)
    compilation = engine.compiler.compilation.Compilation.open(
        build_neg_model("N,3,8,8"), {"insert_op_conf": write_config(tmp_path, input_format="RGB888_U8"), **shapes}
    )
    compilation, feeds = compilation.with_input_files([str(tmp_path / "x.npy")])
    run = run_with_verdict(compilation.finish(), feeds, compare_tensors=True)
    np.testing.assert_equal(run.outputs["y"], -np.float32(images).transpose(0, 3, 1, 2))
    assert run.relative_error == 0
    assert not run_with_verdict(compilation).deviates


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no aipp_op block"),
        ("aipp_op { aipp_mode: static }", "needs input_format"),
        (format_aipp_block(aipp_mode="static", input_format="RGB888_U8", crop_w=3), "line 4: .*crop_w"),
        (format_aipp_block(aipp_mode="static", input_format="PNG"), "input_format cannot be PNG"),
        (
            format_aipp_block(aipp_mode="static", input_format="RGB888_U8", src_image_size_w=9),
            "a width of 9, but the model takes 8",
        ),
        (format_aipp_block(aipp_mode="static", **NV12, **build_crop_settings(16, 16, 1, 0)), "even start"),
        (format_aipp_block(aipp_mode="static", **NV12, **build_crop_settings(16, 16, 10, 0)), "does not lie within"),
        (format_aipp_block(aipp_mode="static", input_format="RGB888_U8", related_input_rank=2), "number 2"),
        (format_aipp_block(aipp_mode="static", input_format="RGB888_U8", mean_chn_0=99999), "mean_chn_0 is 99999"),
    ],
)
def test_invalid_aipp_config_is_rejected(text, message, tmp_path):
    (tmp_path / "a.cfg").write_text(text)
    with pytest.raises(StagescopeError, match=message):
        engine.compile(build_neg_model(), insert_op_conf=tmp_path / "a.cfg")


@pytest.mark.parametrize("settings", [NV12, {"aipp_mode": "dynamic", "max_src_image_size": 999}])
def test_exported_aipp_experiment_compiles_to_same_tasks(settings, stagescope, tmp_path, monkeypatch):
    arguments = (
        save_model(build_neg_model(), tmp_path / "m.onnx"),
        "--insert_op_conf",
        write_config(tmp_path, **settings),
    )
    script = stagescope("whatif", *arguments, "--try", "aicore_num=2", "--export", tmp_path / "out", "--json").json[
        "atc"
    ]
    expected = stagescope("compile", *arguments, "--aicore_num=2", "--json").json["tasks"]
    monkeypatch.chdir(tmp_path / "out")
    assert stagescope("compile", script, "--json").json["tasks"] == expected


def test_accuracy_commands_support_aipp(stagescope, tmp_path):
    assert stagescope("run", "camera_cnn", "--dump", tmp_path / "d", "--dump_format", "cann").status == 0
    assert (
        stagescope("accuracy", "camera_cnn", "--device_dump", tmp_path / "d", "--json").json["relative_error"] < 0.003
    )
    fixed = stagescope("accuracy", "camera_cnn", "--tolerance", 3e-4, "--fix", tmp_path / "keep.cfg", "--json").json
    assert fixed["fixed_relative_error"] < 3e-4
    assert stagescope("run", "camera_cnn", "--input_shape", "image:2,3,64,64", "--json").json["inputs"] == {
        "image": [2, 120, 96, 1]
    }


def test_float_input_is_rejected_with_aipp():
    with pytest.raises(StagescopeError, match="AIPP takes an image's bytes"):
        engine.compile("camera_cnn").load().run({"image": np.zeros((1, 3, 64, 64), np.float32)})
