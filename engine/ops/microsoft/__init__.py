"""The ops that onnxruntime's optimizers and quantizers emit, with the semantics of its CPU kernels."""

from engine.ops.microsoft import attention, layers, quant

__all__ = ["attention", "layers", "quant"]
