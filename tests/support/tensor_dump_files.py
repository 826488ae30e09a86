"""Write tensor dump files in CANN's format."""

import numpy as np

from engine.io.cann.schema import get_message_classes


def write_dump_file(directory, name, stored, format_code, origin_shape, origin_format):
    """Written from the format's description, with no code of ours but the schema."""
    dump = get_message_classes()["DumpData"](version="2.0", op_name=name)
    dump.input.add(data_type=7, format=2, shape={"dim": [3]}, size=12)
    dump.output.add(
        data_type=2, format=format_code, shape={"dim": stored.shape}, size=stored.nbytes + 32,
        original_shape={"dim": origin_shape}, original_op={"name": name, "format": origin_format},
    )  # fmt: skip
    head = dump.SerializeToString()
    data = len(head).to_bytes(8, "little") + head + np.int32([1, 2, 3]).tobytes() + stored.tobytes() + bytes(32)
    (path := directory / f"Relu.{name}.5.2.1700000000000000").write_bytes(data)
    return path
