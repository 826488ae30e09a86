"""The execute graph of a dynamic model: host kernels that infer, tile, allocate, copy, launch and free."""
