"""The Dash component that renders one of the custom elements that the scripts in `assets/` define."""

from collections.abc import Mapping
from typing import Any

from dash.development.base_component import Component


class CustomElement(Component):
    """`<stagescope-NAME>`, with a `data-` attribute for each entry of `dataset`. JavaScript owns its behaviour."""

    _namespace = "stagescope"
    _type = "CustomElement"

    def __init__(
        self,
        name: str,
        children: Any = None,
        *,
        className: str = "",
        style: Mapping[str, str] | None = None,
        dataset: Mapping[str, str] | None = None,
    ) -> None:
        self._prop_names = self.available_properties = ["children", "name", "className", "style", "dataset"]
        self._valid_wildcard_attributes: list[str] = []
        self.available_wildcard_properties: list[str] = []
        super().__init__(children=children, name=name, className=className, style=style, dataset=dataset)
