"""Infrastructure that passes share: rules, patterns, the node builder and common rewrites."""
