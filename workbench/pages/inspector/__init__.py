"""The panel that describes the selected node."""
