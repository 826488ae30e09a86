"""A damaged option file or saved compilation works, or gets one message."""

import os

import pytest

import engine
from tests.support.file_mutation import corrupt_bytes
from tests.support.paths import ROOT

SEEDS = range(int(os.environ.get("STAGESCOPE_SEEDS", "300")) // 20)
FILES = {
    "--insert_op_conf": "engine/examples/camera.cfg",
    "--fusion_switch_file": "examples/fusion_switch.cfg",
    "--keep_dtype": "examples/keep_dtype.cfg",
    "--customize_dtypes": "examples/customize_dtypes.cfg",
    "--precision_mode=allow_mix_precision --modify_mixlist": "examples/mixlist.json",
    "--soc_version": "examples/my_chip.toml",
}


def assert_no_traceback(result):
    assert result.status in (0, 3) or (result.status, result.err.count("\n")) == (2, 1)


@pytest.mark.parametrize("flag", FILES)
def test_option_files(flag, stagescope, tmp_path):
    original = ROOT / FILES[flag]
    for seed in SEEDS:
        (path := tmp_path / f"{seed}{original.suffix}").write_bytes(corrupt_bytes(original.read_bytes(), seed))
        assert_no_traceback(stagescope("run", "residual_cnn", *flag.split(), path))


def test_saved_compilations(stagescope, tmp_path):
    original = engine.compile("running_average").save(tmp_path / "whole").read_bytes()
    for seed in SEEDS:
        (path := tmp_path / f"{seed}.stagescope").write_bytes(corrupt_bytes(original, seed))
        assert_no_traceback(stagescope("run", path))
