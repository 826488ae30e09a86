"""The protobuf messages of CANN's files. A field is declared as "number name type", with * if it is repeated."""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

UNKNOWN_FIELDS = "unknown_fields"  # not in CANN: holds the text of fields that a newer release has added
_DTYPE_NAMES = (
    "UNDEFINED FLOAT FLOAT16 INT8 UINT8 INT16 UINT16 INT32 INT64 UINT32 UINT64 BOOL DOUBLE STRING DUAL_SUB_INT8 "
    "DUAL_SUB_UINT8 COMPLEX64 COMPLEX128 QINT8 QINT16 QINT32 QUINT8 QUINT16 RESOURCE STRING_REF DUAL VARIANT BF16 INT4 "
    "UINT1 INT2 UINT2 COMPLEX32 HIFLOAT8 FLOAT8_E5M2 FLOAT8_E4M3FN FLOAT8_E8M0 FLOAT6_E3M2 FLOAT6_E2M3 FLOAT4_E2M1 "
    "FLOAT4_E1M2 HIFLOAT4"
)
FORMATS = {
    0: "NCHW", 1: "NHWC", 2: "ND", 3: "NC1HWC0", 4: "FRACTAL_Z", 12: "NC1HWC0_C04", 13: "FRACTAL_Z_C04", 16: "HWCN",
    20: "C1HWNCoC0", 27: "NDHWC", 29: "FRACTAL_NZ", 30: "NCDHW", 32: "NDC1HWC0", 33: "FRACTAL_Z_3D", 47: "NCL",
}  # fmt: skip
ENUMS = {
    "DataType": [f"DT_{name}" for name in _DTYPE_NAMES.split()],
    "ListType": [
        f"VT_LIST_{name}"
        for name in ("NONE", "STRING", "INT", "FLOAT", "BOOL", "BYTES", "TENSOR_DESC", "TENSOR", "GRAPH",
            "NAMED_ATTRS", "DATA_TYPE")
    ],
    "OnnxType": ["UNDEFINED", "FLOAT", "INT", "STRING", "TENSOR", "GRAPH", "FLOATS", "INTS", "STRINGS", "TENSORS",
        "GRAPHS"],
}  # fmt: skip
_MESSAGES = {
    # GE's IR. A map is declared as its entries, which is the same on the wire.
    "ModelDef": "1 name string; 2 version uint32; 3 custom_version string; 7 graph GraphDef*; 11 attr Entry*",
    "GraphDef": "1 name string; 4 input string*; 5 output string*; 6 op OpDef*; 11 attr Entry*",
    "OpDef": """1 name string; 2 type string; 5 input string*; 10 attr Entry*; 20 has_out_attr bool; 21 id int64;
        22 stream_id int64; 23 input_name string*; 24 src_name string*; 25 src_index int64*; 26 dst_name string*;
        27 dst_index int64*; 28 input_i int64*; 29 output_i int64*; 30 workspace int64*; 31 workspace_bytes int64*;
        32 is_input_const bool*; 33 input_desc TensorDescriptor*; 34 output_desc TensorDescriptor*;
        35 subgraph_name string*""",
    "TensorDescriptor": """1 name string; 2 dtype DataType; 3 shape Shape; 4 layout string; 5 attr Entry*;
        9 has_out_attr bool; 10 size int64; 11 weight_size int64; 12 reuse_input bool; 13 output_tensor bool;
        14 device_type string; 15 input_tensor bool; 16 real_dim_cnt int64; 17 reuse_input_index int64;
        18 data_offset int64; 19 cmps_size int64; 20 cmps_tab bytes; 21 cmps_tab_offset int64""",
    "Shape": "1 dim int64*",
    "TensorDef": "1 desc TensorDescriptor; 2 data bytes",
    "NamedAttrs": "1 name string; 2 attr Entry*",
    "Entry": "1 key bytes; 2 value AttrDef",
    "AttrDef": """1 list ListValue; 2 s bytes; 3 i int64; 4 f float; 5 b bool; 7 bt bytes; 10 func NamedAttrs;
        11 td TensorDescriptor; 12 t TensorDef; 13 g GraphDef; 14 list_list_int IntRows; 15 dt int64;
        16 list_list_float FloatRows; 17 expression bytes""",
    "ListValue": """2 s bytes*; 3 i int64*; 4 f float*; 5 b bool*; 7 bt bytes*; 8 td TensorDescriptor*; 9 t TensorDef*;
        10 g GraphDef*; 11 na NamedAttrs*; 12 dt int64*; 20 val_type ListType""",
    "IntRows": "1 list_list_i IntRow*",
    "IntRow": "1 list_i int64*",
    "FloatRows": "1 list_list_f FloatRow*",
    "FloatRow": "1 list_f float*",
    # The part of ONNX that a ge_onnx dump uses.
    "OnnxModel": "1 ir_version int64; 2 producer_name string; 7 graph OnnxGraph",
    "OnnxGraph": "1 node OnnxNode*; 2 name string",
    "OnnxNode": "1 input string*; 2 output string*; 3 name string; 4 op_type string; 5 attribute OnnxAttribute*",
    "OnnxAttribute": """1 name string; 2 f float; 3 i int64; 4 s bytes; 6 g OnnxGraph; 7 floats float*; 8 ints int64*;
        9 strings bytes*; 20 type OnnxType""",
    # The tasks of an .om.
    "ModelTaskDef": "10 task TaskDef*; 11 memory_size uint64; 12 stream_num uint32; 13 event_num uint32",
    "TaskDef": """1 id uint32; 2 type uint32; 10 stream_id uint32; 11 event_id uint32; 20 kernel Kernel;
        21 kernel_ex KernelEx; 25 kernel_hccl KernelHccl; 26 event_ex EventEx; 31 memcpy_async Memcpy;
        40 kernel_with_handle HandleKernel""",
    "Kernel": "1 context Context; 10 stub_func bytes; 11 block_dim uint32",
    "HandleKernel": "1 context Context; 12 block_dim uint32",
    "Context": "1 kernel_type uint32; 4 op_index uint32",
    "KernelEx": "4 op_index uint32",
    "KernelHccl": "8 op_index uint32",
    "EventEx": "1 op_index uint32",
    "Memcpy": "4 count uint64; 6 op_index uint32",
    # A tensor dump.
    "DumpData": "1 version string; 2 dump_time uint64; 3 output DumpOutput*; 4 input DumpInput*; 6 op_name string",
    "DumpOutput": """1 data_type int32; 2 format int32; 3 shape Shape; 4 original_op OriginalOp; 5 data bytes;
        6 size uint64; 7 original_shape Shape; 8 sub_format int32""",
    "DumpInput": """1 data_type int32; 2 format int32; 3 shape Shape; 4 data bytes; 5 size uint64;
        6 original_shape Shape; 7 sub_format int32""",
    "OriginalOp": "1 name string; 2 output_index uint32; 3 data_type int32; 4 format int32",
}


@cache
def get_message_classes(*new_dtypes: str) -> dict[str, Any]:
    """Return the message classes by name. Text format names its dtypes, so `new_dtypes` declares any unknown ones."""
    file = descriptor_pb2.FileDescriptorProto(name="cann.proto", syntax="proto3")
    for name, values in {**ENUMS, "DataType": [*ENUMS["DataType"], *new_dtypes]}.items():
        file.enum_type.add(name=name, value=[{"name": value, "number": number} for number, value in enumerate(values)])
    for name, declarations in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for declaration in f"{declarations}; 9999 {UNKNOWN_FIELDS} string*".split(";"):
            number, field_name, type_name = declaration.split()
            field = message.field.add(name=field_name, number=int(number))
            field.label = field.LABEL_REPEATED if type_name.endswith("*") else field.LABEL_OPTIONAL
            type_name = type_name.removesuffix("*")
            if type_name[0].isupper():
                field.type_name = type_name
            else:
                field.type = descriptor_pb2.FieldDescriptorProto.Type.Value(f"TYPE_{type_name.upper()}")
            if name == "AttrDef" and field_name != UNKNOWN_FIELDS:
                field.oneof_index = 0
        if name == "AttrDef":
            message.oneof_decl.add(name="value")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}
