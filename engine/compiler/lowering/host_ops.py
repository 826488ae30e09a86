"""The kernels of an execute graph, under GE's names.

A node's `phase` attribute says when it runs, and `compute` is the compute graph node that it was lowered from.
"""

from engine.ir.graph import Node

INIT, MAIN, DEINIT = "Init", "Main", "DeInit"

STREAM = "SplitRtStreams"
ALLOCATOR = "SelectL2Allocator"
CLOSE_ALLOCATOR = "DestroyAllocator"
BINARY = "SinkNodeBinWithHandle"
WEIGHT = "SinkWeightData"
INFER_SHAPE = "InferShape"
TILING = "CacheableTiling"
TILING_DFX = "TilingAppendDfxInfo"
SIZE = "CalcTensorSizeFromStorage"
ALLOC = "AllocMemHbm"
ALLOC_OUTPUT = "AllocModelOutTensor"
FREE = "FreeMemory"
TO_DEVICE = "MakeSureTensorAtDevice"
COPY_H2D = "CopyH2D"
COPY_FLOW = "CopyFlowLaunch"
SYNC = "SyncStream"
COPY_D2H = "CopyD2H"
LAUNCH_DYNAMIC = "LaunchKernelWithHandle"
LAUNCH_STATIC = "LaunchKernelWithFlag"
LAUNCH_AI_CPU = "AicpuLaunchCCKernel"
LAUNCH_ACLNN = "ExecuteOpFunc"
RESULT_SHAPE = "GetOutputShapeFromHbmBuffer"
COPY_RESULT = "AicpuCopyOutput"
HOST_COMPUTE = "AicpuHostCompute"
STATIC_PART = "DavinciModelExecute"
TENSOR = "BuildTensor"
REF_TENSOR = "BuildRefTensor"  # its consumer must release it
TO_OUTPUT = "EnsureTensorAtOutMemory"

AI_CORE_LAUNCHES = frozenset(
    f"{kernel}With{variant}"
    for kernel in ("LaunchKernel", "AtomicLaunchKernel", "LaunchMixKernel")
    for variant in ("Flag", "Handle")
)
# A launch reads its stream, its binary, its arguments from tiling, and then the addresses of its inputs and outputs.
LAUNCH_ARGUMENTS, LAUNCH_IO = 2, 3
# A copy reads the stream, the allocator, and then for each tensor its data, size, storage shape and dtype.
COPY_TENSORS = 2
EMBEDDED_BYTES = 128  # the maximum total size of the host tensors in the arguments of one launch


def get_phase(node: Node) -> str:
    return str(node.attrs.get("phase", MAIN))
