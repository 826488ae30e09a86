"""The passes. Each takes an Editor and the options, and changes the graph only through the Editor."""
