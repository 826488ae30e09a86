"""CANN's own files, where STAGESCOPE_CANN names a folder of them, and dumps that are written here."""

import json
import os
from pathlib import Path

import pytest

CANN_DIRECTORY = Path(os.environ.get("STAGESCOPE_CANN", "unset"))
_manifest = json.loads((CANN_DIRECTORY / "expected.json").read_text()) if CANN_DIRECTORY.is_dir() else {}
EXPECTED = {name: entry["facts"] for name, entry in _manifest.get("files", _manifest).items() if "/" in name}


def get_cann_path(name):
    if not CANN_DIRECTORY.is_dir():
        pytest.skip("STAGESCOPE_CANN does not name the folder of CANN's own files")
    return CANN_DIRECTORY / name


def format_block(name, *lines):
    return "\n".join([f"{name} {{", *(f"  {line}" for item in lines for line in item.splitlines()), "}"])


def format_attr(key, *value):
    return format_block("attr", f'key: "{key}"', format_block("value", *value))


def format_string_list(key, *values):
    return format_attr(key, format_block("list", *(f's: "{item}"' for item in values), "val_type: VT_LIST_STRING"))


def format_desc(side, shape=(8, 16), dtype="DT_FLOAT16", *more):
    size = 2 * shape[0] * shape[1] + 32
    return format_block(
        f"{side}_desc",
        f"dtype: {dtype}",
        format_block("shape", *(f"dim: {n}" for n in shape)),
        'layout: "ND"',
        f"size: {size}",
        *more,
    )


def format_op(name, op_type, inputs=(), *more, result=None):
    edges = [f'input: "{item if ":" in item else item + ":0"}"' for item in inputs]
    tensors = [*(format_desc("input") for _ in inputs), result or format_desc("output")]
    return format_block("op", f'name: "{name}"', f'type: "{op_type}"', *edges, *more, *tensors)


def format_graph(name, *ops):
    return format_block("graph", f'name: "{name}"', *ops) + "\n"
