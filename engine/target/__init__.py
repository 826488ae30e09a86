"""The hardware: chips, op stores, storage formats, tiling and the cost model."""
