"""Building ONNX models in a few lines."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from onnx import ModelProto


class ModelBuilder:
    """Collects nodes, named as torch's exporter would. Arrays among a node's inputs become weights."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self._nodes: list[tuple[str, list[str], str, dict[str, Any]]] = []
        self._weights: dict[str, np.ndarray] = {}
        self._results: dict[str, list[str]] = {}
        self._used: Counter[str] = Counter()

    def generate_weight(self, *shape: int, fan_in: float = 100) -> np.ndarray:
        return (self.rng.standard_normal(shape) / math.sqrt(fan_in)).astype(np.float32)

    def add_op(self, scope: str, kind: str, *inputs: str | np.ndarray | float, **attrs: Any) -> str:
        prefix = f"/{scope}/" if scope else ""
        stem = prefix + kind.rpartition("::")[2]
        name = f"{stem}_{self._used[stem]}" if self._used[stem] else stem
        self._used[stem] += 1
        names = [operand if isinstance(operand, str) else f"{name}.{slot}" for slot, operand in enumerate(inputs)]
        for tensor, operand in zip(names, inputs, strict=True):
            if not isinstance(operand, str):
                self._weights[tensor] = operand if isinstance(operand, np.ndarray) else np.array(operand, np.float32)
        self._nodes.append((kind, names, name, attrs))
        return name

    def add_split(self, scope: str, x: str, sizes: list[int], axis: int) -> list[str]:
        name = self.add_op(scope, "Split", x, np.array(sizes), axis=axis)
        self._results[name] = [f"{name}:{index}" for index in range(len(sizes))]
        return self._results[name]

    def add_conv(self, scope: str, x: str, c_in: int, c_out: int, side: int, stride: int = 1, pad: bool = True) -> str:
        weight = self.generate_weight(c_out, c_in, side, side, fan_in=c_in * side * side / 2)
        x = self.add_op(scope, "Conv", x, weight, pads=[side // 2 * pad] * 4, strides=[stride] * 2)
        scale, shift, mean, variance = (offset + self.generate_weight(c_out) for offset in (1, 0, 0, 1))
        return self.add_op(scope, "BatchNormalization", x, scale, shift, mean, variance)

    def add_linear(self, scope: str, x: str, width_in: int, width_out: int) -> str:
        product = self.add_op(scope, "MatMul", x, self.generate_weight(width_in, width_out, fan_in=width_in))
        return self.add_op(scope, "Add", product, self.generate_weight(width_out))

    def add_classifier(self, x: str, channels: int) -> str:
        features = self.add_op("head", "Flatten", self.add_op("head", "GlobalAveragePool", x))
        return self.add_op(
            "head",
            "Gemm",
            features,
            self.generate_weight(10, channels, fan_in=channels),
            self.generate_weight(10),
            transB=1,
        )

    def build_model(
        self, name: str, inputs: Mapping[str, tuple[type, Sequence[Any]]], outputs: dict[str, str]
    ) -> ModelProto:
        from onnx import TensorProto, helper, numpy_helper, shape_inference

        renamed = {tensor: public for public, tensor in outputs.items()}
        nodes = [
            helper.make_node(
                kind.rpartition("::")[2],
                [renamed.get(tensor, tensor) for tensor in sources],
                [renamed.get(tensor, tensor) for tensor in self._results.get(node, [node])],
                node,
                domain=kind.rpartition("::")[0] or None,
                **attrs,
            )
            for kind, sources, node, attrs in self._nodes
        ]
        input_infos = [
            helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
            for key, (dtype, shape) in inputs.items()
        ]
        results = [helper.make_tensor_value_info(key, TensorProto.UNDEFINED, None) for key in outputs]
        weights = [numpy_helper.from_array(value, key) for key, value in self._weights.items()]
        graph = helper.make_graph(nodes, name, input_infos, results, weights)
        domains = {"": 17} | {node.domain: 1 for node in nodes if node.domain}
        opsets = [helper.make_opsetid(domain, version) for domain, version in domains.items()]
        return shape_inference.infer_shapes(helper.make_model(graph, opset_imports=opsets, ir_version=8))
