"""The debugger, and the tensor viewer's slices."""

import base64

import numpy as np
import pytest

import engine
from engine.analysis.execution.seeded_inputs import generate_inputs
from engine.debugger import Debugger
from engine.ir.tensor import FLOAT32, TensorDesc
from tests.support.accuracy_models import build_faulty_model, build_named_model
from tests.support.models import generate_normal, run_onnxruntime
from workbench.presenters.tensors import ViewedTensor, build_tensor_view


@pytest.mark.parametrize("name", ["residual_cnn", "branchy_net", "candidate_filter"])
def test_stepping_matches_normal_run(name):
    compilation = engine.compile(name)
    inputs = generate_inputs(compilation.history["prepare"].graph)
    with Debugger(compilation, inputs) as debugger:
        stops = list(iter(debugger.step, None))
        np.testing.assert_equal(debugger.outputs, compilation.load().run(inputs))
        assert [stop.number for stop in stops] == list(range(1, len(stops) + 1))
        earlier_stop = debugger.go_to(3)
        np.testing.assert_equal(
            [operand.value for operand in earlier_stop.values], [operand.value for operand in stops[2].values]
        )


def test_breakpoint_exposes_bytes_and_values():
    model = build_faulty_model("overflow")
    inputs = {"x": generate_normal(16, 64)}
    with Debugger(engine.compile(model, oo_level="O1"), inputs) as debugger:
        _, operand, value = debugger.resume(["big"]).values[-1]
        model.graph.output.add(name="big")
        np.testing.assert_allclose(value, run_onnxruntime(model, inputs)["big"], atol=2)
        raw_bytes = debugger.read(f"{operand.space}:{operand.offset:#x}", operand.desc.storage_bytes)
        assert sorted(np.frombuffer(raw_bytes, value.dtype)) == sorted(value.ravel())
        assert "In square" in debugger.resume(overflow=True).reason
        assert debugger.resume() is None


def test_watchpoint_stops_at_every_writer():
    compilation = engine.compile("residual_cnn")
    tasks = compilation.report()["tasks"]
    writer_names = [
        task["node"] for task in tasks if any(offset <= 600 < offset + size for offset, size in task["writes"])
    ]
    with Debugger(compilation) as debugger:
        assert [stop.task.node.name for stop in iter(lambda: debugger.resume(address="600"), None)] == writer_names
        assert len(writer_names) > 1
        assert debugger.writer_of("0x258")[1].node.name == writer_names[-1]
        for address, expected_message in (("heap:4", "is not a valid address"), ("9" * 12, "is outside")):
            with pytest.raises(engine.StagescopeError, match=expected_message):
                debugger.resume(address=address)


def test_failed_task_stops_debugger():
    model = build_named_model("g (int64[3] ids) => (float[3,64] rows) { rows = Gather(w, ids) }")
    with Debugger(engine.compile(model), {"ids": np.int64([1, 99, 2])}) as debugger:
        stop = debugger.resume()
        assert stop.has_failed
        assert stop.values[1].value.tolist() == [1, 99, 2]
        assert debugger.step() is stop


def render_plane(value, text=""):
    picture = build_tensor_view(ViewedTensor("x", TensorDesc.from_origin(FLOAT32, value.shape), value), {"slice": text})
    return np.frombuffer(base64.b64decode(picture["cells"])).reshape([side["cells"] for side in picture["sides"]])


def test_slicing_matches_numpy():
    x = generate_normal(2, 5, 6, 1)
    np.testing.assert_array_equal(render_plane(x), x[0, :, :, 0])
    np.testing.assert_array_equal(render_plane(x, "[:, -1, 1:4, 0]"), x[:, -1, 1:4, 0])
    assert render_plane(x, "1,2,3,0") == x[1, 2, 3, 0]
    assert render_plane(np.array(np.float32(3))) == 3
    for text in ("0,0", ":,:,:,0", "2,:,:,0", "0,3:3,:,0", "a,0,0,0"):
        with pytest.raises(engine.StagescopeError, match="is not a valid slice of"):
            render_plane(x, text)


def test_downsampling_preserves_outliers():
    x = generate_normal(1000, 3001)
    x[777, 3000] = -1e6
    x[5, 5] = np.nan
    cells = render_plane(x)
    assert cells.size < 50_000
    assert (np.nanmin(cells), np.isnan(cells).sum()) == (-1e6, 1)
