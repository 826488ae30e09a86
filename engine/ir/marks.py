"""The keys of `Node.marks`. Attributes define what an op computes; marks record how the compiler implements it."""

NO_FOLD = "no_constant_folding"
KEEP_DTYPE = "keep_dtype"  # inherited by the node's replacement
ACLNN = "aclnn"  # the host runs the node through the single-op library
STORAGE_AXES = "storage_axes"  # the axes along which a reduction runs on the tensor in storage format
FIXPIPE = "fixpipe"  # the cube op whose output unit executes the node
NO_TASK = "no_task"  # the slices of this Concat or Split alias the whole tensor; the value is their row count
TILING = "tiling"
TUNED = "tuned"  # the tuning bank key of the node's tiling
UNFUSED = "unfused_by_tuning"  # the tuning bank key of a fusion scope that ends at the node
VARIABLE = "variable"  # the input stays on the device; the output named by the value, if any, updates it after each run
HOST_TILING = "host_tiling"  # the host computes the tiling from a value that it reads back from the device
OPTIONAL_INPUTS = "optional_inputs"  # on NetOutput: for each input that is held as a constant, a Data node with its id
