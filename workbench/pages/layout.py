"""The Layout page: the position of each element of a tensor in memory. `layout.js` draws it."""

from workbench.pages.components import Content, PageContext, render_grid, render_heading
from workbench.pages.custom_element import CustomElement


def render_page(context: PageContext) -> Content:
    return [
        render_heading(
            "Layout", "The position of each element of a tensor in its storage format. Select a tensor below."
        ),
        CustomElement("layout", className="layout card"),
        render_grid(context.job, "tensors", "Tensors of the compiled model"),
    ]
