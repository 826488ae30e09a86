"""Entries of single-op JSON files."""

SOFTMAX = {
    "op": "SoftmaxV2",
    "input_desc": [{"format": "ND", "shape": [8, 16], "type": "float16"}],
    "output_desc": [{"format": "ND", "shape": [8, 16], "type": "float16"}],
    "attr": [{"name": "axes", "type": "list_int", "value": [1]}],
}


def build_op_entry(op, *tensors, **attrs):
    input_descs = [item if isinstance(item, dict) else {"shape": list(item), "type": "float"} for item in tensors]
    return {
        "op": op,
        "input_desc": input_descs,
        "attr": [{"name": key, "value": value} for key, value in attrs.items()],
    }
