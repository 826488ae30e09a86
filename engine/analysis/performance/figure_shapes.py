"""The input shapes that a compilation's times and memory sizes apply to."""

from collections.abc import Mapping

from engine.compiler.compilation import Compilation
from engine.compiler.report import get_planned_shapes
from engine.ir.tensor import Array, Shape, format_shape, is_static


def get_figure_shapes(compilation: Compilation, feeds: Mapping[str, Array] | None = None) -> dict[str, Shape]:
    """Return the shapes of a run's `feeds`, or without a run those that `compilation.trace` assumes."""
    if feeds is not None:
        return {name: value.shape for name, value in feeds.items()}
    return get_planned_shapes(compilation.graph)


def format_shapes(shapes: Mapping[str, Shape], max_input_count: int = 4) -> str:
    texts = [f"{name} {format_shape(shape)}" for name, shape in shapes.items()]
    omitted = f" and {len(texts) - max_input_count:,} more" if len(texts) > max_input_count else ""
    return ", ".join(texts[:max_input_count]) + omitted


def describe_figure_shapes(compilation: Compilation, feeds: Mapping[str, Array] | None = None) -> str:
    """Name the input shapes behind the figures. Return "" for a model that has only one possible set of shapes."""
    shapes = format_shapes(get_figure_shapes(compilation, feeds))
    if compilation.plan.is_dynamic:
        if feeds is None:
            return f"The model is dynamic, with inputs {shapes}. It has no feature memory or time until it runs."
        return f"The model is dynamic. Times and memory are those of the last run, with {shapes}."
    if gear_count := len(compilation.options.gears):
        origin = "the last gear" if feeds is None else "the gear of the last run"
        return f"Times are for {origin}: {shapes}. The planned memory, streams and tasks cover all {gear_count} gears."
    if all(is_static(node.outputs[0].origin_shape) for node in compilation.imported_graph.inputs):
        return ""
    return f"The model has dynamic dimensions. All figures are for the shapes that it was compiled with: {shapes}."
