"""A kernel of another run is matched by name with a kernel here, and not with a Data node that is named after it."""

import engine
from engine.analysis.performance.op_times import get_nodes_by_name
from tests.support.models import parse_model


def test_name_lookup_prefers_kernel_to_data_node():
    model = parse_model("g (float[?,16] x) => (float[1,16] y) { a = ReduceMax<axes = [0]>(x) y = Softmax(a) }")
    compilation = engine.compile(model, input_shape="x:-1,16", static_model_ops_lower_limit=1)
    nodes = get_nodes_by_name(compilation.final_stage)
    kernels = [kernel for plan in compilation.plan.iter_plans() for kernel in plan.kernels]
    assert [nodes[kernel.name].id for kernel in kernels] == [kernel.id for kernel in kernels]
    names = [node.name for graph in compilation.graph.iter_graphs() for node in graph]
    assert any(names.count(kernel.name) > 1 for kernel in kernels)
