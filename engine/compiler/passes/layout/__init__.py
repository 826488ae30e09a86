"""Passes that propagate storage formats, and insert and merge conversions."""
