"""Separators between digits are refused where dropping them would give another number."""

import json

import numpy as np
import pytest

import engine
from engine.debugger import Debugger
from engine.errors import StagescopeError
from engine.io.cann.acl_json import parse_dump_settings
from engine.ir.tensor import TensorDesc
from workbench.presenters.tensors import ViewedTensor, build_tensor_view


def test_debugger_address_parsing():
    debugger = Debugger(engine.compile("residual_cnn"))
    try:
        assert [debugger.parse_address(text).offset for text in ("1,024", "Feature: 0x400", "1024")] == [1024] * 3
        for text in ("1,5", "10 20", "0x10,16"):
            with pytest.raises(StagescopeError, match=text):
                debugger.parse_address(text)
    finally:
        debugger.close()


def test_tensor_slice_parsing():
    value = np.zeros((20, 20), np.float32)
    tensor = ViewedTensor("x", TensorDesc.from_origin(value.dtype, value.shape), value)
    assert build_tensor_view(tensor, {"slice": "[ 12, 2 : 6 ]"})["index"] == [12, [2, 6]]
    with pytest.raises(StagescopeError, match="1 2, :"):
        build_tensor_view(tensor, {"slice": "1 2, :"})


def test_dump_step_parsing():
    def parse_steps(text):
        return parse_dump_settings(json.dumps({"dump": {"dump_step": text}}), "acl.json").steps

    assert parse_steps("1 | 3 - 4") == (range(1, 2), range(3, 5))
    with pytest.raises(StagescopeError, match="dump_step cannot be '1 2'"):
        parse_steps("1 2")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("whatif", "residual_cnn", "--try=memory_planner=tight"), "the gear of the last run: image ["),
        (("diff", "residual_cnn", "residual_cnn", "--b=memory_planner=tight"), "the last gear: image [2,3,64,64]"),
    ],
)
def test_commands_report_gear_of_modeled_time(stagescope, arguments, expected):
    assert expected in stagescope(*arguments, "--input_shape=image:-1,3,64,64", "--dynamic_batch_size=1,2").out
