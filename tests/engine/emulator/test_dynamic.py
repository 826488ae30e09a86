"""Ranges, gears and shapes that depend on data, against onnxruntime."""

from collections import Counter

import numpy as np
import onnx
import pytest

import engine
from engine.analysis.verdict import run_with_verdict
from engine.errors import DeviceError, InputError, OptionError, UnsupportedError
from engine.examples import EXAMPLES
from engine.ir.editor import Editor
from engine.ir.history import Stage
from tests.support.dynamic_models import generate_candidate_feeds
from tests.support.history_assertions import assert_events_explain_every_stage
from tests.support.models import (
    CHIPS,
    ORIGIN,
    compute_max_error,
    generate_normal,
    generate_random_model,
    parse_model,
    run_onnxruntime,
)


@pytest.mark.parametrize("seed", range(30))
def test_random_models_match_onnxruntime_with_ranges_and_gears(seed):
    model, feeds = generate_random_model(seed)
    trailing_dims = feeds["x"].shape[1:]
    shape_options = (
        {"input_shape": {"x": ("1~3", *trailing_dims)}},
        {"input_shape": {"x": (-1, *trailing_dims)}, "dynamic_batch_size": [3, 1, 2]},
    )
    for options in shape_options:
        origin_precision, default_precision = (
            engine.compile(model, soc_version=CHIPS[seed % 2], **options, **mode) for mode in (ORIGIN, {})
        )
        assert_events_explain_every_stage(default_precision.history)
        loaded = origin_precision.load()
        for batch in (2, 1, 3):
            x = {"x": generate_normal(batch, *trailing_dims)}
            assert compute_max_error(loaded.check(x), run_onnxruntime(model, x)) < 1e-5
        run = run_with_verdict(default_precision, x, compare_tensors=True)
        assert compute_max_error(run.outputs, run_onnxruntime(model, x)) < 0.01
        assert 0 < max(run.accuracy.by_port.values()) < 0.02


def build_dynamic_cnn():
    model = EXAMPLES["residual_cnn"].build()
    del model.graph.value_info[:]
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize(
    "options",
    [{"input_shape": "image:1,3,-1,-1", "dynamic_image_size": "32,48;64,20"}, {"input_shape": "image:1,-1,8~64,-1"}],
)
def test_dynamic_image_sizes_match_onnxruntime(options):
    loaded = engine.compile(build_dynamic_cnn(), **options).load()
    for size in ((64, 20), (32, 48)):
        feeds = {"image": generate_normal(1, 3, *size)}
        assert compute_max_error(loaded.check(feeds), run_onnxruntime(build_dynamic_cnn(), feeds)) < 0.002


def test_gears_share_memory_and_reject_other_shapes():
    geared = engine.compile("geared_cnn")
    largest = engine.compile("residual_cnn", input_shape="image:4,3,64,64")
    for key in ("const_memory_size", "feature_memory_size"):
        assert 0 <= geared.summary()[key] - largest.summary()[key] <= 1024
    loaded = geared.load()
    assert loaded.execute({"image": generate_normal(1, 3, 64, 64)}).trace.end_us < geared.trace.end_us
    with pytest.raises(InputError, match=r'not one of the gears.*"image:1,3,64,64", "image:2,3,64,64" and "image:4,'):
        loaded.run({"image": generate_normal(3, 3, 64, 64)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic_batch_size": "1,2"}, "needs an input_shape with -1"),
        ({"input_shape": "image:1,3,-1,-1", "dynamic_batch_size": "1,2"}, "-1 in the first dimension"),
        ({"input_shape": "image:-1,3,64,64", "dynamic_batch_size": "2,2"}, "all different"),
        ({"input_shape": "image:-1,3,64,-1", "dynamic_dims": "1,8;2"}, "needs 2 values"),
        ({"input_shape": "image:-1,3,64,64", "dynamic_dims": "1;2", "dynamic_batch_size": "1,2"}, "exclude each other"),
        ({"input_shape": "image:8~2,3,64,64"}, "ends before it starts"),
    ],
)
def test_invalid_shape_options_are_rejected(options, message):
    with pytest.raises(OptionError, match=message):
        engine.compile("residual_cnn", **options)


def test_gears_reject_data_dependent_shapes():
    with pytest.raises(UnsupportedError, match="static within a gear"):
        engine.compile("candidate_filter", input_shape="candidates:-1,32", dynamic_batch_size="1,2")


@pytest.mark.parametrize(
    ("body", "shape_values"),
    [("y = Reshape(r, s)", [[6, 2], [1, -1]]), ("y = Slice(r, first, s)", [[2, 3], [0, 4], [9, -1]])],
)
def test_shape_operand_from_host_or_device(body, shape_values):
    for source in ("s = Identity(given)", "minus = Neg(given) s = Neg(minus)"):
        text = f"g (float[3,4] x, int64[2] given) => (float[?,?] z) {{ {source} r = Relu(x) {body} z = Neg(y) }}"
        model = parse_model(text, first=[0, 0])
        loaded = engine.compile(model, **ORIGIN).load()
        for values in shape_values:
            feeds = {"x": generate_normal(3, 4), "given": np.array(values)}
            execution = loaded.execute(feeds)
            np.testing.assert_equal(execution.outputs, run_onnxruntime(model, feeds))
            assert execution.trace.counts["D2H"] == ("Neg" in source)


@pytest.mark.parametrize("limit", [2, 4, -1])
def test_non_zero_runs_with_static_partition(limit):
    compilation = engine.compile("candidate_filter", static_model_ops_lower_limit=limit, **ORIGIN)
    assert ("PartitionedCall" in compilation.report()["op_types"]) == (limit == 2)
    loaded = compilation.load()
    for feeds in (
        generate_candidate_feeds(512),
        generate_candidate_feeds(1),
        generate_candidate_feeds(1, -1),
        generate_candidate_feeds(40, 0),
    ):
        assert (
            compute_max_error(loaded.check(feeds), run_onnxruntime(EXAMPLES["candidate_filter"].build(), feeds)) < 1e-5
        )
    with pytest.raises(InputError, match=r"\[513,32\], which is outside the range .* \[1~512,32\]"):
        loaded.run(generate_candidate_feeds(513))
    loaded.unload()


def test_tiling_is_cached_by_shape():
    compilation = engine.compile("candidate_filter")
    loaded = compilation.load()
    first, repeated, resized = (loaded.execute(generate_candidate_feeds(count)).trace for count in (40, 40, 41))
    assert (repeated.counts["tiling miss"], repeated.counts["tiling hit"]) == (0, first.counts["tiling miss"])
    assert repeated.end_us < min(first.end_us, resized.end_us)
    tilings = Counter(node.attrs["phase"] for node in compilation.history[-1].graph if node.op == "CacheableTiling")
    assert (tilings["Init"], tilings["Main"]) == (1, first.counts["tiling miss"])


def load_before_stage(compilation, stage):
    """Load the execute graph as it was before `stage`."""
    del compilation.history.stages[[entry.name for entry in compilation.history].index(stage) :]
    return compilation.load()


def test_zero_copy_saves_one_copy_per_output():
    before = load_before_stage(engine.compile("candidate_filter"), "zero_copy").execute(generate_candidate_feeds(40))
    after = load_before_stage(engine.compile("candidate_filter"), "constant_motion").execute(
        generate_candidate_feeds(40)
    )
    np.testing.assert_equal(after.outputs, before.outputs)
    assert before.trace.counts["D2D"] - after.trace.counts["D2D"] == 2


def load_mutated_model(compilation, mutate):
    editor = Editor(compilation.history[-1].graph)
    with editor.rewrite("test", "A fault.") as rewrite:
        mutate(rewrite, next(node for node in editor if node.op == "FreeMemory" and "Mul" not in node.name))
    compilation.history.stages.append(Stage("faulty", editor.commit()[0]))
    return compilation.load()


def test_allocator_detects_leak_and_double_free():
    with pytest.raises(DeviceError, match="1 block of device memory leaked"):
        load_mutated_model(engine.compile("candidate_filter"), lambda rewrite, free: rewrite.remove(free)).run(
            generate_candidate_feeds(40)
        )

    def duplicate_free(rewrite, free):
        rewrite.add(
            free.op, "again", origin=free, inputs=free.inputs, control_inputs=free.control_inputs, attrs=free.attrs
        )

    with pytest.raises(DeviceError, match="a second time"):
        load_mutated_model(engine.compile("candidate_filter"), duplicate_free).run(generate_candidate_feeds(40))


def test_run_command_supports_dynamic_shapes(stagescope, tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(EXAMPLES["transformer_block"].build(), path)
    arguments = ["run", path, "--input_shape=input_ids:1,4~64", "--json"]
    assert stagescope(*arguments).json["inputs"] == {"input_ids": [1, 64], "attention_mask": [1, 64]}
    assert stagescope(*arguments, "--run_shape", "input_ids:1,9").json["outputs"][0]["shape"] == [1, 9, 128]
    refused = stagescope(*arguments, "--run_shape", "input_ids:1,3")
    assert (refused.status, "outside the range" in refused.err) == (2, True)
